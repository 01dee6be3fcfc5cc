"""From a captured graph to something that runs. `backend.py` has the whole flow."""
