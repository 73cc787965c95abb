package main

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

const denyIngress = `{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: deny}, spec: {podSelector: {}}}`

// deniedFlood has one thread send as fast as it can, for some seconds, to pods that admit nothing.
func deniedFlood(t lab.T) (rows []row) {
	l := lab.New(t)
	node := l.AddNode(lab.NodeConfig{NoDaemon: true, Families: []lab.Family{lab.IPv4}})
	node.Start(logDenials(node)...)
	sender := l.AddOutside("198.51.100.7")
	var pods []unix.Sockaddr
	for i := range size(110, 2) {
		_, addr := sockaddrOf(netip.AddrPortFrom(node.AddPod(lab.PodSpec{Name: fmt.Sprint("pod-", i)}).Addr(lab.IPv4), 9))
		pods = append(pods, addr)
	}
	l.Apply("deny.yaml", denyIngress)

	for _, victims := range [][]unix.Sockaddr{pods[:1], pods} {
		var busy, packets, records sample
		for range size(11, 1) {
			logged, before, start := linesIn(t, flowLog(node)), cpuSeconds(t, node.Daemon.Pid), time.Now()
			sent := sendFor(t, sender, victims, time.Second)
			took := time.Since(start)
			busy = append(busy, 100*(cpuSeconds(t, node.Daemon.Pid)-before)/took.Seconds())
			packets = append(packets, float64(sent)/took.Seconds())
			records = append(records, float64(linesIn(t, flowLog(node))-logged)/took.Seconds())
		}
		must.Eventually(t, func() error {
			if linesIn(t, flowLog(node)) == 0 {
				return errors.New("the flood left no record")
			}
			return nil
		})
		rows = append(rows, row{
			fmt.Sprintf("Daemon's CPU while it logs a denied flood at %s", plural(len(victims), "pod", "pods")),
			fmt.Sprintf("%s %% of a core; %.0f %% in the worst second", busy.spread(1), busy.quantile(1)),
			fmt.Sprintf("%s packets and %s records a second", thousands(int(packets.median())), thousands(int(records.median()))),
			atMost(busy.quantile(1), 20, "% at worst"),
		})
	}
	return rows
}

func sendFor(t lab.T, from *lab.Host, to []unix.Sockaddr, span time.Duration) (sent int) {
	must.NoError(t, from.Do(func() error {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		for start := time.Now(); err == nil && time.Since(start) < span; sent++ {
			err = unix.Sendto(fd, nil, 0, to[sent%len(to)])
		}
		return err
	}))
	return sent
}

func linesIn(t lab.T, file string) int {
	text, err := os.ReadFile(file)
	must.NoError(t, err)
	return bytes.Count(text, []byte("\n"))
}
