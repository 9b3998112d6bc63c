#!/bin/sh
# Runs an nvcc command that has -Xptxas=-v, and keeps its output beside the object as *.ptxas.txt.
# A register spill or a serialised wgmma (ptxas's C75xx notes) is an error, since either one leaves
# a kernel right but much slower. With --warn as the first argument it is a warning: registers are
# allotted differently by each release of nvcc, and that should not stop a user's install.

level=error
if [ "$1" = --warn ]; then
  level=warning
  shift
fi

object=
previous=
for argument; do
  [ "$previous" = -o ] && object=$argument
  previous=$argument
done
[ -n "$object" ] || exec "$@"

report=$object.ptxas.txt
"$@" >"$report" 2>&1
status=$?
grep -v -e '^ptxas info' -e 'bytes stack frame' "$report" >&2
[ "$status" -eq 0 ] || exit "$status"

awk -v level="$level" '
  /Function properties for/ { kernel = $NF }
  /[1-9][0-9]* bytes spill/ { print level ": registers spill in " kernel ":" $0; failed = 1 }
  /\(C75/ { print level ": " $0; failed = 1 }
  END { exit failed }
' "$report" >&2 && exit 0
echo "The whole report is in $report" >&2
[ "$level" = warning ] && exit 0
rm -f "$object"
exit 1
