# shellcheck shell=bash
# The endpoint picker behind a real Envoy, with pods from a real kube-apiserver. make fetches both.
apt_need python3-venv util-linux mount
make test-picker
