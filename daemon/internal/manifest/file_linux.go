package manifest

import (
	"errors"
	"io/fs"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// changeTime is the inode's, which "cp -p" and "touch" cannot set back.
func changeTime(info fs.FileInfo) time.Time {
	return time.Unix(info.Sys().(*syscall.Stat_t).Ctim.Unix())
}

// takeReadLease takes a read lease, which the kernel refuses while the file
// is open for writing. Where leases are not available, it does nothing.
func takeReadLease(in *os.File) (release func(), err error) {
	_, err = unix.FcntlInt(in.Fd(), unix.F_SETLEASE, unix.F_RDLCK)
	if errors.Is(err, unix.EAGAIN) && !isRemote(in) {
		return nil, errBeingWritten
	}
	return func() { _, _ = unix.FcntlInt(in.Fd(), unix.F_SETLEASE, unix.F_UNLCK) }, nil
}

// isRemote reports a network file system, which may refuse a lease even without a writer.
func isRemote(in *os.File) bool {
	var stat unix.Statfs_t
	if unix.Fstatfs(int(in.Fd()), &stat) != nil {
		return false
	}
	magic := uint32(stat.Type)
	return magic == unix.NFS_SUPER_MAGIC || magic == unix.CIFS_SUPER_MAGIC || magic == unix.SMB2_SUPER_MAGIC
}
