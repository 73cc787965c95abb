package datapath

import (
	"errors"
	"fmt"
	"math"
	"time"
)

// Hook names a way to attach a program.
type Hook string

// Auto picks the newer of two hooks if the kernel has it.
const (
	Auto      Hook = "auto"
	TCX       Hook = "tcx"       // on veths, from Linux 6.6
	Clsact    Hook = "clsact"    // on veths
	Netfilter Hook = "netfilter" // for the verdict, from Linux 6.4
	XtBPF     Hook = "xt_bpf"    // for the verdict
)

// Stage is how far a flow has come. It picks the flow's timeout.
type Stage uint8

// The stages of TCP and SCTP, then of UDP and echoes, then of all else.
const (
	Handshake   = Stage(bpfStageSTAGE_HANDSHAKE)
	Established = Stage(bpfStageSTAGE_ESTABLISHED)
	HalfClosed  = Stage(bpfStageSTAGE_HALF_CLOSED)
	Closed      = Stage(bpfStageSTAGE_CLOSED)
	Reset       = Stage(bpfStageSTAGE_RESET)
	Datagram    = Stage(bpfStageSTAGE_DATAGRAM)
	Stream      = Stage(bpfStageSTAGE_STREAM)
	Other       = Stage(bpfStageSTAGE_OTHER)
	Stages      = Stage(bpfStageSTAGES)
)

func (s Stage) String() string {
	return [Stages]string{
		Handshake: "handshake", Established: "established", HalfClosed: "half-closed", Closed: "closed",
		Reset: "reset", Datagram: "datagram", Stream: "stream", Other: "other",
	}[s%Stages]
}

// Config is what an operator can choose. Any of it may differ from the last start.
type Config struct {
	// Dir is a directory on a BPF file system.
	Dir string
	// NoMount is for a container, whose own mount would end with it and take the pins along.
	NoMount             bool
	TCHook, VerdictHook Hook
	// Mark is the one bit of the packet mark that the xt_bpf hook uses.
	Mark uint32

	MaxFlows, MaxFlowsPerPod, MaxPendingFlows uint32
	MaxAddresses, MaxRows                     uint32
	// DirectEntries is how many entries of the direct-mapped flow table new flows may take.
	// Tests lower it to reach the hash tables.
	DirectEntries uint32
	// EventRate caps a pod's events a second, for drops and for new flows each.
	EventRate uint32
	Timeouts  [Stages]time.Duration

	// Tests force these, to stand in for other machines.
	ordering   ordering
	withoutBTF bool
}

// DefaultConfig returns the kernel's usual timeouts, and sizes that fit a busy node.
func DefaultConfig() Config {
	return Config{
		Dir:    "/sys/fs/bpf/latch",
		TCHook: Auto, VerdictHook: Auto,
		Mark:     defaultMark,
		MaxFlows: 1 << 18, MaxFlowsPerPod: 1 << 16, MaxPendingFlows: 1 << 15,
		MaxAddresses: 1 << 19, MaxRows: 1 << 19,
		DirectEntries: 1 << 16, EventRate: 200,
		Timeouts: [Stages]time.Duration{
			Handshake: 2 * time.Minute, Established: 5 * 24 * time.Hour, HalfClosed: time.Hour,
			Closed: 2 * time.Minute, Reset: 10 * time.Second,
			Datagram: 30 * time.Second, Stream: 2 * time.Minute, Other: 10 * time.Minute,
		},
	}
}

// maxTimeout is what 32 bits of jiffies hold at 1000 a second.
const maxTimeout = math.MaxUint32 * time.Millisecond

func (c Config) validate() error {
	var errs []error
	if c.TCHook != Auto && c.TCHook != TCX && c.TCHook != Clsact {
		errs = append(errs, fmt.Errorf("tc hook %q: want auto, tcx or clsact", c.TCHook))
	}
	if c.VerdictHook != Auto && c.VerdictHook != Netfilter && c.VerdictHook != XtBPF {
		errs = append(errs, fmt.Errorf("verdict hook %q: want auto, netfilter or xt_bpf", c.VerdictHook))
	}
	if min(c.MaxFlows, c.MaxFlowsPerPod, c.MaxPendingFlows, c.MaxAddresses, c.MaxRows) == 0 {
		errs = append(errs, errors.New("every table size and quota must be at least 1"))
	}
	for stage, timeout := range c.Timeouts {
		if timeout < 10*time.Millisecond || timeout > maxTimeout {
			errs = append(errs, fmt.Errorf("%s timeout %s: want 10ms to %s", Stage(stage), timeout, maxTimeout.Truncate(time.Hour)))
		}
	}
	return errors.Join(errs...)
}
