package main

import (
	"fmt"
	"io"
	"os"

	"github.com/containernetworking/cni/pkg/types"
)

// maxInput leaves room for what a runtime adds to the entry: a pod's
// annotations and port mappings, or a node's attachments.
const maxInput = 8 << 20

// boundStdin replaces standard input, which skel would read however long it is,
// by a pipe with the same content. It returns that content too.
func boundStdin() ([]byte, *types.Error) {
	verb := os.Getenv("CNI_COMMAND")
	if info, _ := os.Stdin.Stat(); verb == "" || verb == "VERSION" && (info == nil || info.Mode()&os.ModeCharDevice != 0) {
		return nil, nil // run by hand, with no input
	}
	text, err := io.ReadAll(io.LimitReader(os.Stdin, maxInput+1))
	if len(text) > maxInput {
		return nil, types.NewError(types.ErrDecodingFailure, fmt.Sprintf("the network configuration is larger than %d MiB", maxInput>>20), "")
	}
	var in *os.File
	if err == nil {
		os.Stdin, in, err = os.Pipe()
	}
	if err != nil {
		return nil, types.NewError(types.ErrIOFailure, "cannot read the network configuration", err.Error())
	}
	go func() {
		_, _ = in.Write(text) // skel reports a text that is cut short
		in.Close()
	}()
	return text, nil
}
