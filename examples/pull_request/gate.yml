# A pull request's gate. Copy this file to .github/workflows/, and gate.sh to ci/. Then set the
# runner's label, OPS and INSTALL. The runner needs CANN, torch_npu and gradfuzz.
name: gradients

on: pull_request

permissions:
  contents: read
  pull-requests: write

concurrency:
  group: gradients-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  gate:
    # A fork's code must not run on your own machine unreviewed.
    if: github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, ascend]
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    env:
      BASE: ${{ github.event.pull_request.base.sha }}
      OPS: family:softmax,glu
      INSTALL: pip install --no-deps --no-build-isolation .
      TIME: 3m
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - name: Replay the corpus, fuzz, and compare with the base
        run: |
          # shellcheck source=/dev/null
          source /usr/local/Ascend/ascend-toolkit/set_env.sh
          ci/gate.sh --target npu
      - name: Post the summary
        if: ${{ !cancelled() && hashFiles('gate/report/summary.md') != '' }}
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: |
          cat gate/report/summary.md >> "$GITHUB_STEP_SUMMARY"
          gh pr comment "$NUMBER" --body-file gate/report/summary.md --edit-last --create-if-none
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: gradients
          path: gate/
