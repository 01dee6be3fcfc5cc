import json

from benchmarks import denoisers, publish


def test_the_benchmark_measures_a_row_and_a_later_run_merges_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(denoisers, "in_fresh_process", lambda function, *arguments: function(*arguments))

    def bench(*words):
        places = ["--out", str(tmp_path), "--cache", str(tmp_path / "cache")]
        monkeypatch.setattr("sys.argv", ["denoisers", "smoke", "--peers", *places, *words])
        assert denoisers.main() == 0
        return json.loads((tmp_path / f"{publish.NAME}.json").read_text())["rows"]["smoke"]

    first = bench("--starts", "--rounds", "2")
    assert first["contenders"]["accelshim"]["error"] < 1e-4
    assert len(first["contenders"]["accelshim"]["speed_ups"]) == 2
    assert first["kernel_seconds"]["matmul"] > 0
    assert (tmp_path / f"{publish.NAME}.png").exists()

    second = bench("--starts", "eager", "--starts-only")
    assert second["contenders"] == first["contenders"]
    assert list(second["starts"]) == ["eager"]


def test_the_page_owns_up_to_a_loss_a_failure_and_an_older_figure(tmp_path):
    def timed(ratio, run):
        return {"seconds": [1 / ratio], "speed_ups": [ratio], "error": 0.0, "run": run}

    old = {"contenders": {"eager": timed(1, "monday"), "openvino": timed(1.5, "monday")}}
    new = {
        "contenders": {
            "eager": timed(1, "friday"),
            "accelshim": timed(0.8, "friday"),
            "inductor": {"failed": "no g++"},
        },
        **{"gflop": 80, "fma_peak_gflops": 128, "read_gb_per_s": 20, "kernel_seconds": {"matmul": 3, "copy": 1}},
        **{"kernel_gflop": {"matmul": 288}, "compiled_share": 0.99},
    }
    results = {"machine": denoisers.describe_machine(), "rows": {"pixart": denoisers.merged(old, new)}}
    page = publish.write(results, tmp_path).read_text(encoding="utf-8")
    assert "| pixart | 80 | 1.00 s | failed | not run | 1.50x (1.50-1.50) † | 0.80x (0.80-0.80) |" in page
    assert "accelshim is slower than eager" in page
    assert "| pixart | 128 | 20 | 64 (50%) | 96 (75%) | 99.0% | matmul 75%, copy 25% |" in page
