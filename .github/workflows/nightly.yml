# The npu job runs only where the repository variable NPU_RUNNER is set. Variables:
#   NPU_RUNNER    a label of the self-hosted Ascend runner, which must be 2.327.1 or newer
#   NPU_CARDS     how many workers to spread over the cards, or auto (default: 1)
#   NPU_PYTHON    the interpreter that has torch and torch_npu (default: python3)
#   CANN_SET_ENV  CANN's set_env.sh, if it is not in the usual place
name: nightly

on:
  schedule:
    - cron: "17 18 * * *"
  workflow_dispatch:
    # Fixed choices, so that a budget cannot outgrow its job's timeout.
    inputs:
      npu_time:
        description: Time to fuzz on the NPU
        type: choice
        options: [10m, 1h, 4h, 8h]
        default: 8h
      emulator_time:
        description: Time to fuzz on the emulator
        type: choice
        options: [10m, 1h, 2h, 5h]
        default: 1h

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  npu:
    name: Ascend NPU
    if: vars.NPU_RUNNER != ''
    runs-on: [self-hosted, "${{ vars.NPU_RUNNER }}"]
    # Two runs would compete for the same cards.
    concurrency: nightly-npu
    timeout-minutes: 600
    env:
      BUDGET: ${{ inputs.npu_time || '8h' }}
      CARDS: ${{ vars.NPU_CARDS || '1' }}
      PYTHON: ${{ vars.NPU_PYTHON || 'python3' }}
      SET_ENV: ${{ vars.CANN_SET_ENV || '/usr/local/Ascend/ascend-toolkit/set_env.sh' }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Set up
        id: setup
        run: |
          # shellcheck source=/dev/null
          source "$SET_ENV"
          make setup
      - name: Replay the corpus
        run: |
          # shellcheck source=/dev/null
          source "$SET_ENV"
          .venv/bin/gradfuzz replay --target npu --large --out findings/replay
      - name: Fuzz
        if: ${{ !cancelled() && steps.setup.outcome == 'success' }}
        run: |
          # shellcheck source=/dev/null
          source "$SET_ENV"
          .venv/bin/gradfuzz run --target npu --time "$BUDGET" --workers "$CARDS"
      - name: Show the summaries
        if: always()
        run: |
          for summary in findings/summary.md findings/replay/summary.md; do
            if [ -f "$summary" ]; then cat "$summary" - <<< "" >> "$GITHUB_STEP_SUMMARY"; fi
          done
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: findings-npu
          path: findings/

  emulator:
    name: Emulator (not NPU hardware)
    runs-on: ubuntu-latest
    # GitHub ends a hosted job after 360 minutes.
    timeout-minutes: 350
    env:
      BUDGET: ${{ inputs.emulator_time || '1h' }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Set up
        id: setup
        run: make setup
      # Without --large: those cases need up to 13 GB, more than some hosted runners have.
      - name: Replay the corpus
        run: .venv/bin/gradfuzz replay --target emulator --out findings/replay
      - name: Fuzz
        if: ${{ !cancelled() && steps.setup.outcome == 'success' }}
        run: .venv/bin/gradfuzz run --target emulator --time "$BUDGET" --workers 2
      - name: Show the summaries
        if: always()
        run: |
          for summary in findings/summary.md findings/replay/summary.md; do
            if [ -f "$summary" ]; then cat "$summary" - <<< "" >> "$GITHUB_STEP_SUMMARY"; fi
          done
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: findings-emulator
          path: findings/
