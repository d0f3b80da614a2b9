"""With this folder on `PYTHONPATH`, every test that imports Flax is skipped, however indirectly."""

import pytest

pytest.skip("needs Flax", allow_module_level=True)
