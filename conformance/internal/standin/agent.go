package standin

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/netip"
	"net/rpc"
	"os"
	"slices"
)

// Agent is the net/rpc service of the agent command. It is served on standard
// input and output, so one exec carries any number of probes and no policy
// can come between a test and its client.
type Agent struct{}

// Probe runs the probes side by side.
func (Agent) Probe(probes []Probe, results *[]Result) error {
	*results = runAll(probes)
	return nil
}

// Lookup makes one DNS lookup.
func (Agent) Lookup(lookup Lookup, result *LookupResult) (err error) {
	*result, err = lookup.Run()
	return err
}

// Resolve looks a name up as a program in the pod would.
func (Agent) Resolve(name string, addrs *[]netip.Addr) error {
	found, err := net.DefaultResolver.LookupNetIP(context.Background(), "ip", name)
	for _, addr := range found {
		*addrs = append(*addrs, addr.Unmap())
	}
	slices.SortFunc(*addrs, netip.Addr.Compare)
	return err
}

func runAgent([]string) error {
	if err := rpc.Register(Agent{}); err != nil {
		return err
	}
	rpc.ServeConn(struct {
		io.Reader
		io.WriteCloser
	}{os.Stdin, os.Stdout})
	return nil
}

// firstAct runs the probes in its argument, a JSON list, as soon as the
// container starts, and leaves their results as its termination message.
func firstAct(args []string) error {
	if len(args) != 1 {
		return errors.New("give one JSON list of probes")
	}
	var probes []Probe
	if err := json.Unmarshal([]byte(args[0]), &probes); err != nil {
		return err
	}
	report, err := json.Marshal(runAll(probes))
	if err != nil {
		return err
	}
	return os.WriteFile("/dev/termination-log", report, 0o600)
}
