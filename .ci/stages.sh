# Runs shell functions as stages. A failed stage stops no other, and `report` lists what failed.
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
root=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export TF_CPP_MIN_LOG_LEVEL=2 PIP_DISABLE_PIP_VERSION_CHECK=1
# Compile only the modules that are imported, and each of them once.
export PIP_COMPILE=0
unset PYTHONDONTWRITEBYTECODE

# Never call this beside `if`, `&&` or `||`: there bash ignores `set -e`, also in a subshell.
run_stages() {
    local stage began result
    for stage in "$@"; do
        began=$SECONDS
        echo "== $stage"
        (set -e; "$stage") 2>&1 | tee "$scratch/$stage.log"
        if [ "${PIPESTATUS[0]}" = 0 ]; then result=passed; else result=FAILED; fi
        echo "$result: $stage, in $((SECONDS - began)) s" >> "$scratch/report"
        grep -E '^(FAILED|ERROR) ' "$scratch/$stage.log" | sed 's/^/    /' >> "$scratch/report"
    done
    return 0 # A stage's failure is in the report.
}

report() {
    echo "== all stages, in $SECONDS s"
    cat "$scratch/report" && ! grep -q '^FAILED' "$scratch/report"
}
