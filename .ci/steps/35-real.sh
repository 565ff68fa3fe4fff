# shellcheck shell=bash
apt_need curl iproute2 python3-venv
