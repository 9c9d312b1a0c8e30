"""The tests that run on the emulated cuda device, which is a stand-in. `ci/test-emulated` runs them."""
