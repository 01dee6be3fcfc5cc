"""What every other folder uses: options, errors, the report, progress and per-thread values."""
