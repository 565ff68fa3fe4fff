# shellcheck shell=bash
# The operator's side, against real programs. The tests start their own etcd and VictoriaMetrics on loopback.
apt_need etcd-server victoria-metrics chromium chromium-driver systemd dpkg-dev zsh fish
make test-ops
