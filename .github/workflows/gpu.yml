name: GPU

# Not on pull requests, which would run a stranger's code on a self-hosted machine.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu

jobs:
  test:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make check
      - run: make test
      - run: make test-slow
      - run: make test-as-others
      - run: make bench ARGS="--json times.json"
      - uses: actions/upload-artifact@v4
        with:
          name: times
          path: times.json
