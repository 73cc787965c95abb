#!/bin/busybox sh
# The guest's first process: runs every test binary, reports, and powers off.
/bin/busybox mkdir -p /dev /proc /run /sbin /sys /tmp /usr/bin /usr/sbin /var
/bin/busybox --install -s
export PATH=/bin:/sbin:/usr/bin:/usr/sbin LATCH_BIN_DIR=/programs

run_tests() {
	mount -t devtmpfs dev /dev && mount -t proc proc /proc && mount -t sysfs sys /sys &&
		mount -t tmpfs run /run && mount -t tmpfs tmp /tmp && ln -s /run /var/run || return
	# What the labs use, and not what Latch must get loaded by itself. Two tests
	# cannot both wait for a module: busybox's modprobe returns early for the second.
	modprobe -a br_netfilter dummy ip6t_REJECT ip_vs_rr ipt_REJECT macvlan nf_conntrack_netlink \
		nft_chain_nat nft_masq nft_nat nft_numgen nft_reject_ipv4 nft_reject_ipv6 sctp tun veth vxlan \
		xt_MASQUERADE xt_nat || return
	ulimit -n 65536 && ulimit -l unlimited # before 5.11, maps count as locked memory
	ip link set lo up
	# All namespaces share one CPU's queue, which one test's flood must not fill for the others.
	sysctl -qw net.core.netdev_max_backlog=200000 || return

	failed=0
	for dir in /tests/*; do
		echo "Linux $(uname -r): ${dir##*/}"
		cd "$dir" || return
		others=$(./test -test.list '^(Test|Fuzz)' | awk "NR % $GUESTS != $GUEST" | tr '\n' '|')
		xargs -0 ./test -test.skip "^(${others}none)\$" </arguments || failed=1
	done
	return $failed
}

run_tests
echo "guest exit status $?"
poweroff -f
