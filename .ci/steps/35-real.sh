# shellcheck shell=bash
apt_need curl python3-venv
