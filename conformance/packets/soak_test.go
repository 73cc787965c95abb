package packets

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

var (
	soakFull = flag.Bool("soak.full", false, "run TestSoak at its full size")
	soakSeed = flag.Uint64("soak.seed", 1, "seed for TestSoak's junk, edits and moments")
)

type soakSize struct{ connections, junk, kills, edits int }

var (
	shortSoak = soakSize{connections: 200, junk: 12_000, kills: 4, edits: 40}
	fullSoak  = soakSize{connections: 10_000, junk: 2_000_000, kills: 100, edits: 1_000}
	// The short form's tables are small, so that its junk overflows them too.
	shortSoakFlags = []string{"--max-flows=16384", "--max-flows-per-pod=2048", "--max-pending-flows=1024", "--seats=16384"}
)

type soak struct {
	*site
	size           soakSize
	random         *rand.Rand
	node           *lab.Node
	client, server *lab.Pod
	outside        *lab.Host
	edits          int
}

func TestSoak(t *testing.T) {
	underEachHookSet(t, func(t *testing.T, base *site) {
		s := &soak{site: base, size: shortSoak, random: rand.New(rand.NewPCG(*soakSeed, 1)), outside: base.outside(1)}
		flags := shortSoakFlags
		if *soakFull {
			// Two full runs at once would pass the limit on open files.
			oneFullSoak.Lock()
			defer oneFullSoak.Unlock()
			s.size, flags = fullSoak, nil
		}
		s.run(t, flags)
	})
}

var oneFullSoak sync.Mutex

func (s *soak) run(t *testing.T, flags []string) {
	s.node = s.site.node(lab.NodeConfig{Flags: flags, NoDaemon: true})
	hideJunkFromConntrack(t, s.node)
	began := time.Now()
	s.node.Start()
	startup := time.Since(began)
	s.client, s.server = s.pod(s.node, "client"), s.pod(s.node, "server")
	noisy, untrusted := s.pod(s.node, "noisy"), s.pod(s.node, "untrusted")
	calmClient, calmServer := s.pod(s.node, "client-calm"), s.pod(s.node, "server-calm")
	s.enforce(s.randomPolicies())

	idle := s.openIdleConnections(t)
	defer func() {
		for _, c := range idle {
			c.Close()
		}
	}()
	traffic := s.startTraffic(calmClient.Host, calmServer.Host)
	traffic.forbid(t, untrusted.Host, s.server.Host)
	traffic.forbid(t, s.client.Host, untrusted.Host)

	junk, far := newJunk(*soakSeed), mutePuppet(t, s.outside)
	client, server, noise := newPuppet(t, s.client.Host), newPuppet(t, s.server.Host), mutePuppet(t, noisy.Host)
	must.NoError(t, errors.Join(client.KeepOnlyPort(closedPort), server.KeepOnlyPort(closedPort)))
	share := s.size.junk / s.size.kills / 4
	for kill := range s.size.kills {
		var flooding sync.WaitGroup
		var err error
		flooding.Go(func() {
			err = errors.Join(
				junk.flood(client, far, share, false), junk.flood(far, server, share, false),
				junk.flood(noise, far, share, true), junk.flood(far, noise, share, true))
		})
		s.liveAndDie(startup, s.size.edits*(kill+1)/s.size.kills)
		flooding.Wait()
		must.NoError(t, err)
	}
	s.node.Start()
	for s.edits < s.size.edits {
		must.NoError(t, s.edit())
	}
	traffic.stop(t)

	for batch := range slices.Chunk(idle, 100) {
		if err := lab.Each(batch, (*lab.Conn).Alive); err != nil {
			t.Fatalf("idle connections died:\n%v", err)
		}
	}
	last := status(t, s.node)
	if last.GetCounters()["over_quota"] == 0 {
		t.Error("the junk never filled a pod's quota")
	}
	t.Logf("%d idle connections outlived %d junk flows, %d kills and %d edits in %s (seed %d, %s and %s); counters: %v",
		len(idle), junk.made, s.size.kills, s.edits, time.Since(began).Round(time.Second), *soakSeed,
		last.GetTcHook(), last.GetVerdictHook(), last.GetCounters())
}

// liveAndDie kills the daemon at a random moment, and starts the next. A third
// die as they start; the rest in the middle of an edit, once goal edits are made.
func (s *soak) liveAndDie(startup time.Duration, goal int) {
	if !s.node.Running() {
		s.node.Latchd = [2]string{"", nextRelease(s.t)}[s.random.IntN(2)]
		if s.random.IntN(3) == 0 {
			s.node.Launch()
			time.Sleep(time.Duration(s.random.Int64N(int64(startup))))
			s.kill()
			return
		}
		s.node.Start()
	}
	took := time.Millisecond
	for s.edits < goal {
		began := time.Now()
		must.NoError(s.t, s.edit())
		took = time.Since(began)
	}
	s.Write("policies.yaml", s.randomPolicies())
	var applying sync.WaitGroup
	applying.Go(func() { _, _ = askStatus(s.node) })
	time.Sleep(time.Duration(s.random.Int64N(int64(took))))
	s.kill()
	applying.Wait()
}

func (s *soak) kill() {
	if s.node.Daemon.Exited() {
		s.t.Fatal("latchd ended by itself")
	}
	s.node.Kill()
}

// edit counts only changes that the daemon has confirmed to be in force.
func (s *soak) edit() error {
	s.Write("policies.yaml", s.randomPolicies())
	if pod := [4]*lab.Pod{s.client, s.server}[s.random.IntN(4)]; pod != nil {
		pod.Object.Labels["shard"] = fmt.Sprint("s", s.random.IntN(4))
		if err := pod.WriteObject(); err != nil {
			return err
		}
	}
	status, err := askStatus(s.node)
	if problems := append(status.GetProblems(), status.GetSource().GetProblems()...); len(problems) > 0 {
		return fmt.Errorf("after an edit latchd reports %q", problems)
	}
	s.edits++
	return err
}

// randomPolicies always let the client call the servers, each time by other
// rules, and beside others that change the pods' identities.
func (s *soak) randomPolicies() string {
	admitting := func(app string) rule {
		forms := []rule{
			pods(app),
			peers(fmt.Sprintf("{podSelector: {matchLabels: {app: %s}}}", app)),
			peers(fmt.Sprintf("{podSelector: {matchExpressions: [{key: app, operator: In, values: [%s, app%d]}]}}", app, s.random.IntN(9))),
			blocks("10.244.0.0/16", "fd00:244::/32"),
		}
		return forms[s.random.IntN(len(forms))]
	}
	decoy := func() rule {
		r := peers(fmt.Sprintf("{podSelector: {matchLabels: {shard: s%d}}}", s.random.IntN(4)))
		r.ports = fmt.Sprintf("{port: %d, endPort: %d}", 6000+s.random.IntN(1000), openPort+s.random.IntN(500))
		return r
	}
	junk := hosts(s.outside).anyPort()
	return ingress("client") + egress("client", admitting("server"), decoy(), junk) +
		ingress("server", decoy(), admitting("client"), junk) + egress("server")
}

// The server is a process of its own, since one may not have 20,000 open files.
func (s *soak) openIdleConnections(t *testing.T) (idle []*lab.Conn) {
	self, err := os.Executable()
	must.NoError(t, err)
	cmd := exec.Command(self)
	cmd.Env = append(os.Environ(), echoServerVar+"=1")
	server := s.Spawn(s.server, cmd)
	must.Become(t, "the server listened", func() bool { return strings.Contains(server.Log(), "listening") })

	for i := range s.size.connections {
		socket, err := lab.Dial(s.client.Host, "tcp", nil, at(s.server.Host, lab.Families[i%2], heldPort))
		must.NoError(t, err)
		idle = append(idle, &lab.Conn{Conn: socket})
		must.NoError(t, idle[i].Alive())
	}
	return idle
}

const echoServerVar = "LATCH_SOAK_SERVER"

// runEchoServer never returns.
func runEchoServer() {
	listener, err := lab.ListenTCP("tcp", heldPort)
	if err != nil {
		log.Fatal(err)
	}
	log.Print("listening")
	for {
		c, err := listener.Accept()
		if err != nil {
			log.Fatal(err)
		}
		go func() {
			defer c.Close()
			_, _ = io.CopyBuffer(struct{ io.Writer }{c}, struct{ io.Reader }{c}, make([]byte, 64))
		}()
	}
}
