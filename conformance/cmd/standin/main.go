// Standin is the one program in the cluster lab's test image.
package main

import (
	"fmt"
	"os"

	"github.com/latch-policy/latch/conformance/internal/standin"
)

func main() {
	if err := standin.Run(os.Args); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}
