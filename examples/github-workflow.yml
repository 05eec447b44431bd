# Compares a PR's kernel with its base, and posts the report. Copy it to .github/workflows/moecheck.yml.
name: moecheck

on:
  pull_request:
    paths: ["**.py", "**.cu", "**.cuh"] # narrow these to the kernel: a PR that changes nothing it loads is not compared

permissions:
  contents: read
  pull-requests: write

env:
  TARGET: my_kernel.py:my_layer

jobs:
  compare:
    runs-on: ubuntu-latest # Triton kernels run in the interpreter here; a runner with a GPU checks the compiled code
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2 # HEAD is the PR merged into its base, which is HEAD^1
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        env:
          MOECHECK: ${{ vars.MOECHECK_URL }} # a variable of your repository: git+https://…/moecheck@COMMIT
        run: python -m pip install "$MOECHECK"
      - name: Compare
        run: moecheck compare HEAD^1 HEAD --target "$TARGET" --out moecheck-report --fail-on-regression
      - name: Summarize
        if: ${{ !cancelled() && hashFiles('moecheck-report/report.md') }}
        run: cat moecheck-report/report.md >> "$GITHUB_STEP_SUMMARY"
      - name: Comment
        # A fork's PR has no right to write, and gets the summary alone.
        if: ${{ !cancelled() && hashFiles('moecheck-report/report.md') && !github.event.pull_request.head.repo.fork }}
        env:
          GH_TOKEN: ${{ github.token }}
          PR: ${{ github.event.pull_request.number }}
        run: gh pr comment "$PR" --body-file moecheck-report/report.md
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: moecheck-report
          path: moecheck-report
