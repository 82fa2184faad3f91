# shellcheck shell=bash
# Conformance, properties and a short fuzz under AddressSanitizer; the pool and the communicator under ThreadSanitizer.
need c++:g++ setarch:util-linux

# The standard library is not instrumented, so ThreadSanitizer cannot see the order in the test runner's channel,
# nor the fence before the last owner of an `Arc` frees it.
mkdir -p target/thread
printf '%s\n' race:mpmc 'race:*free$' >target/thread/suppressions
programs=$(sanitized thread --package opwright-pool --package opwright-comm --test pool --test rounds)
for program in $programs; do
    # It needs addresses that are not randomised, and cannot follow a fork.
    TSAN_OPTIONS=halt_on_error=1:suppressions=target/thread/suppressions setarch -R "$program" \
        --test-threads 1 --nocapture --skip fork
done

scripts/fuzz.sh 20
programs=$(sanitized address --package opwright-fuzz --package opwright-tests --features opwright-fuzz/libfuzzer \
    --test conformance --test properties)
xargs --max-args 1 --max-procs 2 setarch -R <<<"$programs"
