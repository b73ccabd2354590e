#!/usr/bin/env bash
# A pull request's gate, for any CI system. Run it in the checkout of the change:
#
#   BASE=origin/main OPS=glu,family:softmax INSTALL='pip install --no-deps .' gate.sh --target npu
#
#   BASE     the commit to compare with
#   OPS      the ops to fuzz, as for --ops
#   INSTALL  a command that builds and installs the kernels of the checkout that it is run in
#   CORPUS   the folder of case files to replay (default: corpus, if there is one)
#   TIME     how long to fuzz (default: 3m)
#   OUT      a folder for the results, whose earlier ones are replaced (default: gate)
#
# Its arguments go to `gradfuzz replay` and `gradfuzz run`. It ends with gradfuzz's status, and
# leaves the summary in $OUT/report/summary.md. After a failure the base's kernels are installed.
set -euo pipefail

: "${BASE:?name the commit to compare with}" "${OPS:?name the ops to fuzz}"
# Without these two checks, the base could run the change's kernels, and so excuse all their bugs.
: "${INSTALL:?give the command that installs the kernels of a checkout}"
for word in "$@" "${CORPUS:-}"; do
    if [[ ${word#--*=} == /* || ${word#--*=} == ../* ]]; then
        echo "gate.sh: give $word relative to the checkout, so that the base has its own" >&2
        exit 2
    fi
done
if ! git rev-parse --quiet --verify "$BASE^{commit}" >/dev/null; then
    echo "gate.sh: BASE=$BASE is no commit of this checkout; fetch it first" >&2
    exit 2
fi
if [[ -z ${CORPUS:-} && -d corpus && -n $(find corpus -name '*.json') ]]; then
    CORPUS=corpus
fi
mkdir -p "${OUT:=gate}"
rm -rf "${OUT:?}"/{corpus,fuzz,base,report}

# Status 1 is a finding, which the base may have too. Any other failure ends the gate.
found=false
check() {
    local status=0
    gradfuzz "$@" || status=$?
    case $status in
        0) ;;
        1) found=true ;;
        *) exit "$status" ;;
    esac
}

echo "== The change"
bash -c "$INSTALL"
runs=("$OUT/fuzz")
if [[ -n ${CORPUS:-} ]]; then
    check replay "$CORPUS" --out "$OUT/corpus" "$@"
    runs+=("$OUT/corpus")
fi
check run --ops "$OPS" --time "${TIME:-3m}" --out "$OUT/fuzz" "$@"

bases=()
if $found; then
    echo "== The base, $BASE"
    out=$(cd "$OUT" && pwd)
    # The base gets the very cases that failed here, so that luck in fuzzing plays no part.
    cases=()
    for file in "$out"/{corpus,fuzz}/*-*.json; do
        if [[ -f $file ]]; then cases+=("$file"); fi
    done
    base=$(mktemp -d)
    git worktree add --quiet --detach "$base" "$BASE"
    trap 'git worktree remove --force "$base"' EXIT
    (
        cd "$base"
        bash -c "$INSTALL"
        # Whatever cannot run on the base counts as new.
        if [[ -n ${CORPUS:-} ]]; then
            gradfuzz replay "$CORPUS" --out "$out/base/corpus" "$@" || true
        fi
        gradfuzz replay "${cases[@]}" --out "$out/base/findings" "$@" || true
    )
    for folder in "$OUT"/base/{corpus,findings}; do
        if [[ -f $folder/summary.json ]]; then bases+=(--base "$folder"); fi
    done
fi

echo "== The verdict"
gradfuzz report "${runs[@]}" ${bases[@]+"${bases[@]}"} --out "$OUT/report"
