// Demo shows Latch at work on the manifests in examples/, with real pods and
// packets in network namespaces of its own. It fails if a packet's fate differs
// from what "latchctl explain" says.
package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

var (
	http, https = lab.TCP(80), lab.TCP(443)
	apiPort     = lab.TCP(8080)
	sql         = lab.TCP(5432)
)

type demo struct {
	t    lab.T
	lab  *lab.Lab
	node *lab.Node
	// steps and compared count what has been shown.
	steps, compared int
}

func main() { lab.Run(tour) }

func tour(t lab.T) {
	d := &demo{t: t}
	d.step("Build latch, latchd, latchctl and the reference CNI plugins (slow only the first time)")
	lab.Build(t, lab.ReferencePlugins...)
	for _, program := range []string{lab.Latch, lab.Latchd, lab.Latchctl} {
		lab.Build(t, program)
	}

	d.step("Start a node and the pods of examples/pods.yaml, through the CNI chain ptp, latch")
	d.lab = lab.New(t)
	d.node = d.lab.AddNode(lab.NodeConfig{})
	d.apply("pods.yaml")
	web, api, db, toy := d.start("shop", "web"), d.start("shop", "api"), d.start("shop", "db"), d.start("playground", "toy")
	payments := d.outside("payments", "203.0.113.10", "2001:db8:113::10")
	external := d.outside("external", "198.51.100.7", "2001:db8:100::7")

	d.step("With no policy, anyone can reach the database")
	d.try(toy, db, sql)

	d.step("Apply examples/policies.yaml, and try each connection over IPv4 and IPv6")
	d.apply("policies.yaml")
	d.try(external, web, http)
	d.try(web, api, apiPort)
	d.try(api, db, sql)
	d.try(api, payments, https)
	d.try(web, db, sql)
	d.try(toy, db, sql)
	d.try(api, external, https)

	d.step("Ask why the toy was turned away, although it is labelled app=api")
	d.show("explain", "--from", toy.Name, "--to", db.Name, "--port", "5432/tcp")

	d.step("Start a second api pod, which sends the moment that its network is up")
	replica := d.node.NewPod(lab.PodSpec{Namespace: "shop", Name: "api-2", Labels: lab.Labels{"app": "api"}})
	attempts := []attempt{d.prepare(replica, db, sql), d.prepare(replica, external, https)}
	start := time.Now()
	must.NoError(d.t, replica.Add())
	took := time.Since(start)
	d.send(attempts)
	fmt.Printf("   The CNI chain returned after %d ms. The pod's very first packets:\n", took.Milliseconds())
	d.report(attempts)

	d.step("Take that pod's label away while it holds a connection to the database")
	held := lab.Hold(t, replica, db, lab.IPv4, sql)
	replica.Relabel(nil)
	if held.Echo(lab.Silence()) == nil {
		t.Fatalf("the connection outlived the label")
	}
	fmt.Println("   The open connection was cut. A new one:")
	d.try(replica, db, sql)

	if !t.Failed() {
		fmt.Printf("\nAll %d connections went as latchctl explain said. The namespaces go with this process.\n", d.compared)
		fmt.Println("To run your own queries, which needs neither root nor a daemon:")
		fmt.Println("   make build && bin/latchctl explain -f examples/ --from shop/web --to shop/db --port 5432")
	}
}

func (d *demo) step(title string) {
	d.steps++
	fmt.Printf("\n%d. %s\n", d.steps, title)
}

func (d *demo) apply(example string) {
	root, err := lab.ModuleRoot()
	must.NoError(d.t, err)
	text, err := os.ReadFile(filepath.Join(root, "examples", example))
	must.NoError(d.t, err)
	d.lab.Apply(example, string(text))
}

// start makes the sandbox of a pod that the examples describe.
func (d *demo) start(namespace, name string) *lab.Pod {
	pod, err := d.node.NewSandbox(lab.PodSpec{Namespace: namespace, Name: name})
	must.NoError(d.t, err)
	must.NoError(d.t, pod.Add())
	introduce(pod.Host, "pod")
	return pod
}

func (d *demo) outside(name string, addrs ...string) *lab.Host {
	host := d.lab.AddOutside(addrs...)
	host.Name = name
	introduce(host, "outside the cluster")
	return host
}

func introduce(h *lab.Host, what string) {
	fmt.Printf("   %-15s %-13s %-17s %s\n", h.Name, h.Addr(lab.IPv4), h.Addr(lab.IPv6), what)
}

// show prints a latchctl command and its answer.
func (d *demo) show(args ...string) {
	out := d.node.Ctl(args...)
	if out.Stdout == "" {
		d.t.Fatalf("latchctl: %s", out)
	}
	fmt.Println("   $ latchctl", strings.Join(args, " "))
	for line := range strings.Lines(out.Stdout) {
		fmt.Print("   ", line)
	}
}
