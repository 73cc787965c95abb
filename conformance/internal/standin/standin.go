// Package standin is the program that the cluster lab's pods run. It answers
// to the few agnhost commands that the upstream suites use, so that no image
// has to be pulled, and adds servers and clients for Latch's own tests.
package standin

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
)

// Path is where the image holds the program.
const Path = "/agnhost"

// A server opens its sockets and returns, leaving goroutines to serve them.
var servers = map[string]func(args []string) error{
	"pause":          func([]string) error { return nil },
	"serve-hostname": serveHostname,
	"netexec":        netexec,
	"porter":         porter,
	"echo":           echo,
	"beacon":         beacon,
}

var clients = map[string]func(args []string) error{
	"connect":   connect,
	"first-act": firstAct,
	"agent":     runAgent,
}

// Run runs the command that argv names. Called as bash, it takes "-c WORDS",
// where the words are again a command of this program: it is no shell.
func Run(argv []string) error {
	if filepath.Base(argv[0]) == "bash" {
		if len(argv) != 3 || argv[1] != "-c" || !strings.HasPrefix(argv[2], Path+" ") {
			return fmt.Errorf("this bash only runs -c '%s ...'", Path)
		}
		argv = strings.Fields(argv[2])
	}
	if len(argv) < 2 {
		return errors.New("no command given")
	}
	if client, ok := clients[argv[1]]; ok {
		return client(argv[2:])
	}
	server, ok := servers[argv[1]]
	if !ok {
		return fmt.Errorf("unknown command %q", argv[1])
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	defer stop()
	if err := server(argv[2:]); err != nil {
		return err
	}
	<-ctx.Done()
	return nil
}
