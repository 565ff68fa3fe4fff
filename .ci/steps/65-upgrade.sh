# shellcheck shell=bash
# The released commit is upgraded to this build under load, and back.
make test-upgrade
