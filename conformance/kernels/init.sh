#!/bin/busybox sh
# The guest's first process: runs every test binary, reports, and powers off.
/bin/busybox mkdir -p /dev /proc /run /sbin /sys /tmp /usr/bin /usr/sbin /var
/bin/busybox --install -s
export PATH=/bin:/sbin:/usr/bin:/usr/sbin LATCH_BIN_DIR=/programs LATCH_SLOW=3

run_tests() {
	mount -t devtmpfs dev /dev && mount -t proc proc /proc && mount -t sysfs sys /sys &&
		mount -t tmpfs run /run && mount -t tmpfs tmp /tmp && ln -s /run /var/run || return
	# The kernel loads the other modules itself when they are first used.
	modprobe -a br_netfilter ip_vs nf_conntrack sctp tun || return
	ulimit -n 65536
	ip link set lo up

	failed=0
	for dir in /tests/*; do
		echo "Linux $(uname -r): ${dir##*/}"
		(cd "$dir" && xargs -0 ./test </arguments) || failed=1
	done
	return $failed
}

run_tests
echo "guest exit status $?"
poweroff -f
