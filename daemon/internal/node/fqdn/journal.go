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
)

// journal keeps the book across restarts, as lines of JSON.
type journal string

type line struct {
	Namespace string     `json:"namespace"`
	Pod       string     `json:"pod"`
	UID       string     `json:"uid,omitempty"`
	Name      string     `json:"name"`
	Addr      netip.Addr `json:"address"`
	Expiry    time.Time  `json:"expiry"`
}

func lineOf(pod model.PodID, learned pair, expiry time.Time) line {
	return line{pod.Namespace, pod.Name, pod.UID, learned.name, learned.addr, expiry}
}

// load passes over a line that a killed daemon left unfinished. It applies no
// limit, since open connections may rest on what an earlier daemon had room for.
func (j journal) load(b *book) error {
	data, err := os.ReadFile(string(j))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for text := range bytes.Lines(data) {
		var l line
		if json.Unmarshal(text, &l) == nil && l.Addr.IsValid() {
			b.put(model.PodID{Key: model.Key{Namespace: l.Namespace, Name: l.Pod}, UID: l.UID}, pair{l.Addr, l.Name}, l.Expiry)
		}
	}
	return nil
}

func (j journal) add(lines []line) error {
	if len(lines) == 0 {
		return nil
	}
	return write(string(j), os.O_APPEND, lines)
}

// rewrite leaves only what the book has.
func (j journal) rewrite(b *book) error {
	var lines []line
	for pod, p := range b.pods {
		for _, e := range p.oldestFirst() {
			lines = append(lines, lineOf(pod, e.pair, e.expiry))
		}
	}
	next := string(j) + ".next"
	if err := write(next, os.O_TRUNC, lines); err != nil {
		_ = os.Remove(next) // on a full disk, it has taken the last of the room
		return err
	}
	return os.Rename(next, string(j))
}

func write(path string, mode int, lines []line) error {
	// A line starts on a line of its own, whatever became of the last.
	text := bytes.NewBufferString("\n")
	for _, l := range lines {
		if err := json.NewEncoder(text).Encode(l); err != nil {
			return err
		}
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|mode, 0o600)
	if err != nil {
		return err
	}
	_, err = text.WriteTo(file)
	return errors.Join(err, file.Close())
}
