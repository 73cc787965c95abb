// Latch is the chained CNI plugin. It holds a new pod back until latchd has
// put the pod's policy in the kernel, and changes nothing itself.
package main

import (
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"os"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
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
	input, err := boundStdin()
	if err == nil {
		err = skel.PluginMainFuncsWithError(
			skel.CNIFuncs{Add: add, Del: del, Check: check, GC: gc, Status: ready},
			versions{cniversion.PluginSupports(settings.Versions...), input},
			about)
	}
	switch {
	case err == nil:
	case os.Getenv("CNI_COMMAND") == "DEL":
		// A failure here would keep the primary from releasing the pod's address.
		slog.Warn("latchd was not told of DEL; it forgets the pod when its veth goes", "cause", err)
	default:
		_ = json.NewEncoder(os.Stdout).Encode(struct {
			header
			*types.Error
		}{headerFor(input), err})
		os.Exit(1)
	}
}

// header starts every answer with the caller's version, as the specification
// asks. skel leaves it out of errors, and gives its own for VERSION.
type header struct {
	CNIVersion string `json:"cniVersion"`
}

func headerFor(input []byte) header {
	h := header{cniversion.Current()}
	_ = json.Unmarshal(input, &h) // input that cannot be read has an error of its own
	return h
}

type versions struct {
	cniversion.PluginInfo
	input []byte
}

func (v versions) Encode(w io.Writer) error {
	return json.NewEncoder(w).Encode(struct {
		header
		Supported []string `json:"supportedVersions"`
	}{headerFor(v.input), v.SupportedVersions()})
}
