name: gpus
# Started by hand: a self-hosted runner must not run strangers' pull requests.
on: workflow_dispatch
permissions:
  contents: read
jobs:
  nccl:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: ci/test-gpus
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: gpu-record
          path: gpu-record.json
