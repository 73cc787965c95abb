//go:build e2e

package cluster

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/conformance/internal/standin"
	"github.com/latch-policy/latch/internal/must"
)

// shop is the walk-through's application. Each round makes all its requests once, without retry.
type shop struct {
	// suffix ends the names of its namespaces, since the daemons remember an earlier run's flows.
	suffix            string
	db, debug, backup *clusterlab.Pod
	requests          []func(patience time.Duration) error
	rounds            atomic.Int64
}

func deployShop(t *testing.T, c *clusterlab.Cluster) *shop {
	template := c.Namespace(t)
	named := func(name string) *clusterlab.Namespace {
		ns := *template
		ns.Name = name
		return &ns
	}
	suffix := template.Name[strings.LastIndex(template.Name, "-"):]
	store, edge, lab := named("shop"+suffix), named("edge"+suffix), named("lab"+suffix)
	t.Cleanup(func() {
		_, err := c.Kubectl("", "delete", "--wait=false", "namespace", store.Name, edge.Name, lab.Name)
		must.NoError(t, err)
	})
	for _, name := range []string{store.Name, edge.Name, lab.Name} {
		_, err := c.Client.CoreV1().Namespaces().Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
		must.NoError(t, err)
	}
	web, api, db := store.Service("web", 80, 8080), store.Service("api", 80, 9000), store.Service("db", 5432, 5432)
	near, far := c.Nodes[0], c.Nodes[1]
	gateways := deploy(t, c, edge, 1, clusterlab.PodSpec{Name: "gateway", Node: far})
	debuggers := deploy(t, c, lab, 1, clusterlab.PodSpec{Name: "debug", Node: near})
	backups := deploy(t, c, store, 1, clusterlab.PodSpec{Name: "backup", Node: near})
	webs := deploy(t, c, store, 1, clusterlab.PodSpec{Name: "web", Node: near, Args: []string{"echo", "8080"}})
	apis := deploy(t, c, store, 2, clusterlab.PodSpec{Name: "api", Args: []string{"echo", "9000"}})
	dbs := deploy(t, c, store, 1, clusterlab.PodSpec{Name: "db", Node: far, Args: []string{"echo", "5432"}})

	dns := c.StartDNS(t)
	app := &shop{suffix: suffix, db: dbs()[0], debug: debuggers()[0], backup: backups()[0]}
	for i, tier := range [][]*clusterlab.Pod{gateways(), webs(), apis()} {
		for _, pod := range tier {
			agent, next := pod.Agent(), []string{"web", "api", "db"}[i]+"."+store.Name+".svc.cluster.local."
			for family, service := range slices.Concat(web, api, db)[2*i : 2*i+2] {
				app.requests = append(app.requests, func(patience time.Duration) error {
					if found, err := agent.Lookup(standin.Lookup{Resolver: dns[family], Name: next, Timeout: patience}); err != nil || found.Lost {
						return errors.Join(fmt.Errorf("%s had no answer from %s", pod.Name, dns[family]), err)
					}
					results, err := agent.Probe([]standin.Probe{{Protocol: "tcp", To: service, Timeout: patience}})
					if err != nil || results[0].Outcome != standin.Answered {
						return errors.Join(fmt.Errorf("%s to %s: %v", pod.Name, service, results), err)
					}
					return nil
				})
			}
		}
	}
	for _, request := range app.requests {
		must.Within(t, clusterlab.Patience, func() error { return request(silence) })
	}
	pool := hold(t, apis()[0], app.db)
	app.requests = append(app.requests, func(patience time.Duration) error { return clusterlab.Exchange(pool, patience) })
	return app
}

// deploy starts a workload of the kind that the page gives it, and returns a way to wait for its pods.
func deploy(t *testing.T, c *clusterlab.Cluster, ns *clusterlab.Namespace, replicas int32, spec clusterlab.PodSpec) func() []*clusterlab.Pod {
	pod := ns.Object(spec)
	selector, template := &metav1.LabelSelector{MatchLabels: pod.Labels}, corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: pod.Labels}, Spec: pod.Spec}
	must.Within(t, clusterlab.Patience, func() (err error) {
		switch spec.Name {
		case "debug", "backup":
			_, err = c.Client.CoreV1().Pods(ns.Name).Create(t.Context(), pod, metav1.CreateOptions{})
		case "db":
			set := &appsv1.StatefulSet{ObjectMeta: pod.ObjectMeta, Spec: appsv1.StatefulSetSpec{Replicas: &replicas, Selector: selector, Template: template}}
			_, err = c.Client.AppsV1().StatefulSets(ns.Name).Create(t.Context(), set, metav1.CreateOptions{})
		default:
			deployment := &appsv1.Deployment{ObjectMeta: pod.ObjectMeta, Spec: appsv1.DeploymentSpec{Replicas: &replicas, Selector: selector, Template: template}}
			_, err = c.Client.AppsV1().Deployments(ns.Name).Create(t.Context(), deployment, metav1.CreateOptions{})
		}
		return err
	})
	return func() (pods []*clusterlab.Pod) {
		var found []corev1.Pod
		must.Within(t, clusterlab.Patience, func() error {
			list, err := c.Client.CoreV1().Pods(ns.Name).List(t.Context(), metav1.ListOptions{LabelSelector: "app=" + spec.Name})
			must.NoError(t, err)
			found = slices.DeleteFunc(list.Items, func(p corev1.Pod) bool { return p.DeletionTimestamp != nil })
			if len(found) != int(replicas) {
				return fmt.Errorf("%s has %d pods", spec.Name, len(found))
			}
			return nil
		})
		for _, p := range found {
			pods = append(pods, ns.WaitForPod(p.Name))
		}
		return pods
	}
}

// hold opens a connection to the database that lasts as long as the test.
func hold(t *testing.T, from, db *clusterlab.Pod) net.Conn {
	conn, err := from.Dial(net.Dialer{Timeout: clusterlab.Patience}, "tcp", db.Port(5432)[0])
	must.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	must.NoError(t, clusterlab.Exchange(conn, clusterlab.Patience))
	return conn
}

// start makes rounds of requests until the test ends, and fails it for each that fails.
func (s *shop) start(t *testing.T) {
	ctx := t.Context()
	var running sync.WaitGroup
	running.Go(func() {
		for ctx.Err() == nil {
			for _, request := range s.requests {
				if err := request(30 * time.Second); err != nil && ctx.Err() == nil {
					t.Errorf("a request failed: %v", err)
				}
			}
			s.rounds.Add(1)
			time.Sleep(100 * time.Millisecond)
		}
	})
	t.Cleanup(func() {
		running.Wait()
		t.Logf("%d rounds of %d requests", s.rounds.Load(), len(s.requests))
	})
}

// awaitRounds waits until a round has begun and ended.
func (s *shop) awaitRounds(t *testing.T) {
	want := s.rounds.Load() + 2
	must.Within(t, clusterlab.Patience, func() error {
		if s.rounds.Load() < want {
			return errors.New("the application has stalled")
		}
		return nil
	})
}
