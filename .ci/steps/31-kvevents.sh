# shellcheck shell=bash
# Python, for the script that drives the engines' KV-event publishers.
apt_need python3-venv
