name: other upstream releases
on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  newest:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.12
            3.11
      - run: ci/setup
      - run: .venv/bin/python ci/matrix.py --newest
  older:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: ci/test-release 0.18.4 tests/fixes/trainers tests/cli/test_check_launchers.py
      - run: PYTHONPATH=$PWD/.releases/deepspeed-0.18.4 ci/test-emulated -k "deepspeed and (test_fixture or test_stream_races)" || [ $? = 77 ]
      - run: ci/test-trainers -k sft || [ $? = 77 ]
