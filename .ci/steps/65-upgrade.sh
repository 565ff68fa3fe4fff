# shellcheck shell=bash
# The released commit is upgraded to this build under load, and back.
apt_need etcd-server
make test-upgrade
