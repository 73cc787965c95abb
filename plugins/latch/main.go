// Latch is the chained CNI plugin. It holds a new pod back until latchd has
// put the pod's policy in the kernel, and changes nothing itself.
package main

import (
	"fmt"
	"log/slog"
	"os"

	"github.com/containernetworking/cni/pkg/skel"
	cniversion "github.com/containernetworking/cni/pkg/version"

	"github.com/latch-policy/latch/internal/settings"
)

// version is set by the linker.
var version = "devel"

func main() {
	about := "latch " + version
	if len(os.Args) == 2 && os.Args[1] == "--version" {
		fmt.Println(about)
		return
	}
	err := boundStdin()
	if err == nil {
		err = skel.PluginMainFuncsWithError(
			skel.CNIFuncs{Add: add, Del: del, Check: check, GC: gc, Status: ready},
			cniversion.PluginSupports(settings.Versions...),
			about)
	}
	switch {
	case err == nil:
	case os.Getenv("CNI_COMMAND") == "DEL":
		// A failure here would keep the primary from releasing the pod's address.
		slog.Warn("latchd was not told of DEL; it forgets the pod when its veth goes", "cause", err)
	default:
		_ = err.Print()
		os.Exit(1)
	}
}
