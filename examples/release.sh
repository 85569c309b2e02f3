#!/usr/bin/env bash
# Quantizes a model under a recipe's gates, and writes reports on the result.
#
#   release.sh MODEL RECIPE.yaml DIR [PREVIOUS_RELEASE]
#
# The reports go to DIR-reports. If the job is cut short, the same command carries on.
set -euo pipefail
model=$1 recipe=$2 release=${3%/} previous=${4:-}
reports=$release-reports

# ptq replaces the gates' reports itself. The others must not outlive a run that fails before their step.
rm -f "$reports"/{report.html,layers.csv,verify.xml,diff.md}
ptq quantize "$model" --config "$recipe" -o "$release" --force --junit "$reports/gates.xml" --markdown "$reports/gates.md"
ptq inspect "$release" --html "$reports/report.html" --csv "$reports/layers.csv"
ptq verify "$release" --against "$model" --junit "$reports/verify.xml"

if [ -n "$previous" ]; then
  ptq diff "$previous" "$release" --max-sqnr-drop 1 --max-size-increase 2 --markdown "$reports/diff.md"
fi
