# Every task of the fault suite: command.sh JOURNAL QUARTER_SECONDS LINES FAILING_ATTEMPTS [EXTRA]
journal=$1 ticks=$2 lines=$3 failing=$4 extra=$5
run="$SLOTWISE_TASK_ID $SLOTWISE_ATTEMPT $SLOTWISE_RANK $$"

tick() {
    sleep 0.25
    echo "alive $run" >> "$journal"
}

make_files() {
    echo "$SLOTWISE_TASK_ID $SLOTWISE_ATTEMPT" > small.out && cat input small.out > large.out
}

echo "start $run $SLOTWISE_HOSTS $SLOTWISE_HOST_SLOTS" >> "$journal"
if [ "$extra" = gate ]; then
    until [ -e "gates/$SLOTWISE_TASK_ID" ]; do tick; done
fi
while [ "$ticks" -gt 0 ]; do
    if [ "$lines" -gt 0 ]; then
        seq -f "$SLOTWISE_TASK_ID $SLOTWISE_ATTEMPT $ticks %g" "$lines"
        echo "$ticks" >&2
    fi
    tick
    ticks=$((ticks - 1))
done
if [ "$extra" = files ]; then
    # The disk may be full.
    until make_files 2> /dev/null; do tick; done
fi
echo "end $run" >> "$journal"
[ "$SLOTWISE_ATTEMPT" -gt "$failing" ]
