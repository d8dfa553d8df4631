"""The start of a shell script that makes a second host, the network namespace "second"."""

LINK_SECOND_HOST = """
set -e
mount -t tmpfs tmpfs /run
mkdir /run/netns
ip netns add second
ip link add eth0 type veth peer name eth0 netns second
"""
