# Holds the twin against a GPU and the recorded runs every night, gates that and publishes the dashboard.
# docs/nightly.md has the set-up.
name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: Measure nothing, and accept the newest run as the baseline
        type: boolean
        default: false

concurrency: nightly

permissions:
  contents: read

jobs:
  validate:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 240
    container:
      image: ${{ vars.PYTORCH_IMAGE || 'nvcr.io/nvidia/pytorch:26.08-py3' }}
      options: --gpus all --shm-size 16g --ulimit memlock=-1
      # The history and the accepted baseline live on the runner, where they outlast the job.
      volumes:
        - /var/lib/memtwin:/reports
    outputs:
      dashboard: ${{ steps.dashboard.outcome }}
    steps:
      - uses: actions/checkout@v5

      - name: Install memtwin and Megatron-Core beside the container's torch and Transformer Engine
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          python -m pip install nox ".[trace]"

      # The gate decides, since it knows which failures were accepted. But it must have tonight's run to decide on.
      - name: Validate
        if: ${{ !inputs.accept }}
        env:
          # No case starts that would end later, so a slow night still has time to report.
          BUDGET: ${{ vars.BUDGET_SECONDS || 10800 }}
        run: |
          touch "$RUNNER_TEMP/started"
          nox -s validate --no-venv -- --probe cuda --budget "$BUDGET" --out /reports ||
            find /reports/history -name '*.zip' -newer "$RUNNER_TEMP/started" | grep .

      - name: Accept the newest run
        if: ${{ inputs.accept }}
        run: |
          memtwin gate --reports /reports --accept
          memtwin dashboard --reports /reports

      - name: Calibrate and collect the dashboard
        id: dashboard
        run: |
          mkdir -p site
          cp /reports/dashboard.html site/index.html
          memtwin calibrate --reports /reports --out site/calibration.json

      - name: Gate
        if: ${{ !cancelled() && steps.dashboard.outcome != 'skipped' }}
        run: |
          rm -f /reports/gate.md /reports/gate.xml
          status=0
          memtwin gate --reports /reports || status=$?
          cat /reports/gate.md >> "$GITHUB_STEP_SUMMARY"
          cp /reports/gate.xml site/
          exit "$status"

      - uses: actions/upload-pages-artifact@v4
        if: ${{ !cancelled() && steps.dashboard.outcome == 'success' }}
        with:
          path: site

  # A failed gate is when the dashboard is needed most.
  publish:
    needs: validate
    if: ${{ !cancelled() && needs.validate.outputs.dashboard == 'success' }}
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v4
