package fqdn

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/rundir"
)

// journal keeps the entries and aliases across restarts, as lines of JSON.
type journal struct {
	path string
	// behind is set while the file lacks a line.
	behind bool
	// appended is set while it may have lines that a rewrite would drop.
	appended bool
}

// line has an address or an alias's target.
type line struct {
	Namespace string     `json:"namespace"`
	Pod       string     `json:"pod"`
	UID       string     `json:"uid,omitempty"`
	Name      string     `json:"name"`
	Addr      netip.Addr `json:"address,omitzero"`
	Target    string     `json:"target,omitempty"`
	Expiry    time.Time  `json:"expiry"`
}

func lineOf(pod model.PodID, learned pair, expiry time.Time) line {
	return line{pod.Namespace, pod.Name, pod.UID, learned.name, learned.addr, "", expiry}
}

func aliasLine(pod model.PodID, a alias) line {
	return line{pod.Namespace, pod.Name, pod.UID, a.name, netip.Addr{}, a.target, a.expiry}
}

// load skips a line that a killed daemon left unfinished. It applies no limit
// to addresses, since open connections may depend on what an earlier daemon had room for.
func (j *journal) load(es *entries, as aliases) error {
	data, err := os.ReadFile(j.path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for text := range bytes.Lines(data) {
		var l line
		if err := json.Unmarshal(text, &l); err != nil {
			continue
		}
		pod := model.PodID{Key: model.Key{Namespace: l.Namespace, Name: l.Pod}, UID: l.UID}
		if l.Addr.IsValid() {
			es.put(pod, pair{l.Addr, l.Name}, l.Expiry)
		} else if l.Target != "" {
			as.put(pod, alias{l.Name, l.Target, l.Expiry})
			as.shrink(pod)
		}
	}
	return nil
}

// add appends to the file. It makes none: one that has gone has taken earlier lines with it, and only rewrite has those.
func (j *journal) add(lines []line) error {
	if len(lines) == 0 {
		return nil
	}
	file, err := os.OpenFile(j.path, os.O_WRONLY|os.O_APPEND, 0)
	if err == nil {
		// A line starts on a line of its own, whatever became of the last.
		_, err = file.Write(append([]byte("\n"), encode(lines)...))
		err = errors.Join(err, file.Close())
	}
	j.behind, j.appended = j.behind || err != nil, true
	return err
}

// whole reports whether the file is there and has every line.
func (j *journal) whole() bool {
	_, err := os.Stat(j.path)
	return err == nil && !j.behind
}

// rewrite leaves just what es and as have.
func (j *journal) rewrite(es *entries, as aliases) error {
	var lines []line
	for pod, p := range es.pods {
		for _, e := range p.oldestFirst() {
			lines = append(lines, lineOf(pod, e.pair, e.expiry))
		}
	}
	for pod, list := range as {
		for _, a := range list {
			lines = append(lines, aliasLine(pod, a))
		}
	}
	err := rundir.WriteFile(j.path, encode(lines))
	j.behind, j.appended = err != nil, false
	return err
}

func encode(lines []line) []byte {
	var text bytes.Buffer
	for _, l := range lines {
		_ = json.NewEncoder(&text).Encode(l) // every field can be encoded
	}
	return text.Bytes()
}
