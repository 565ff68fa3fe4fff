# shellcheck shell=bash
# The engines' own publishers feed the subscriber.
make test-real-kvevents
