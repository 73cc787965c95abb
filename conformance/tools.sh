#!/bin/sh
# Puts the programs that the cluster tests need, and PATH lacks, in .cache/tools/bin.
set -eu

kubernetes=1.34.3
prefix=$(cd "$(dirname "$0")/.." && pwd)/.cache/tools
PATH=$prefix/bin:$PATH

packages=
programs=
need() {
	package=$1
	shift
	for program; do
		command -v "$program" >/dev/null && continue
		programs="$programs $program"
		case "$packages " in *" $package "*) ;; *) packages="$packages $package" ;; esac
	done
}
need kubernetes-server=$kubernetes kube-apiserver kube-controller-manager kube-scheduler
need kubernetes-node=$kubernetes kubelet kube-proxy
need kubernetes-client=$kubernetes kubectl
need kubernetes-helm helm
need etcd etcd
need buf buf
need coredns coredns
need prometheus prometheus
[ -n "$packages" ] || exit 0

if ! command -v micromamba >/dev/null; then
	cat >&2 <<END
These programs are missing:$programs
Install micromamba and run "make tools" again, which takes them from conda-forge
as$packages.
Or put them on PATH or in $prefix/bin yourself. Debian has etcd as etcd-server.
END
	exit 1
fi

# The environment stands apart, so that only the programs asked for shadow PATH.
verb=create
[ ! -d "$prefix/env/conda-meta" ] || verb=install
# shellcheck disable=SC2086 # One word for each package.
micromamba $verb --yes --quiet --prefix "$prefix/env" --override-channels --channel conda-forge $packages
mkdir -p "$prefix/bin"
for program in $programs; do
	ln -sf "../env/bin/$program" "$prefix/bin/$program"
done
