//go:build !linux

package manifest

import (
	"io/fs"
	"os"
	"time"
)

// These let latchctl, which never watches a directory, build for other systems.

func changeTime(info fs.FileInfo) time.Time { return info.ModTime() }

func takeReadLease(*os.File) (release func(), err error) { return func() {}, nil }
