#!/bin/sh
# Usage: licenses.sh DIRECTORY [BUILD-FLAG...] PACKAGE...
# Fills DIRECTORY with the licences and notices of all that the packages link, Go included.
set -eu
out=$1
shift
packages=$(go list -deps -f '{{with .Module}}{{.Path}}|{{.Dir}}{{else}}go|{{.Root}}{{end}}|{{.Dir}}' "$@")
rm -rf "$out"

# texts lists the files in a directory whose names match a pattern.
texts() {
	find "$1/" -maxdepth 1 -type f -regextype posix-extended -iregex ".*/($2)([-._][^/]*)?" ! -name '*.go'
}

printf '%s\n' "$packages" | while IFS='|' read -r module root dir; do
	# Code that a module has copied keeps its licence beside it, or in a directory above.
	while case $dir in "$root"/*) ;; *) false ;; esac; do
		printf '%s|%s|%s\n' "$module" "$root" "${dir#"$root"}"
		dir=${dir%/*}
	done
	printf '%s|%s|\n' "$module" "$root"
done | sort -u | while IFS='|' read -r module root below; do
	if [ -z "$below" ] && [ -z "$(texts "$root" 'licen[cs]e|copying')" ]; then
		echo "$module is linked, but has no licence file in $root" >&2
		exit 1
	fi
	texts "$root$below" 'licen[cs]e|copying|notice|patents' | while read -r file; do
		install -D -m 644 -t "$out/$module$below" "$file"
	done
done
