# Quantizes a model, gates it and publishes the report. Copy it to .github/workflows in a checkout of ptq,
# and put calibration.txt and held-out.txt beside examples/release.yaml.
name: Quantize
on:
  workflow_dispatch:
    inputs:
      model:
        description: A Hugging Face id
        default: HuggingFaceTB/SmolLM2-135M-Instruct
permissions:
  contents: read
jobs:
  quantize:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install .
      - name: Quantize and gate
        run: examples/release.sh "$MODEL" examples/release.yaml quantized
        env:
          MODEL: ${{ inputs.model }}
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - name: Show the gates, passed or not
        if: ${{ !cancelled() && hashFiles('quantized-reports/*.md') != '' }}
        run: cat quantized-reports/*.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: reports
          path: quantized-reports
      - uses: actions/upload-artifact@v4
        with:
          name: model
          path: quantized
