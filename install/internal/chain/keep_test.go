package chain

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/latch-policy/latch/internal/must"
)

func version(v int) string {
	return fmt.Sprintf(`{"cniVersion":"1.0.0","name":"n","plugins":[{"type":"ptp","mtu":%d}]}`, 1000+v)
}

func chainedVersion(v int) string { return strings.Replace(version(v), "}]", `},{"type":"latch"}]`, 1) }

// rewrites are the ways in which primaries replace their file.
var rewrites = map[string]func(file, text string) error{
	"rename": func(file, text string) error {
		return errors.Join(os.WriteFile(file+".new", []byte(text), 0o644), os.Rename(file+".new", file))
	},
	"in place": func(file, text string) error { return os.WriteFile(file, []byte(text), 0o644) },
	"delete and create": func(file, text string) error {
		return errors.Join(os.Remove(file), os.WriteFile(file, []byte(text), 0o644))
	},
}

// keep runs Keep until the test ends or stop is called.
func keep(t *testing.T, n Node) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	wg.Go(func() {
		if err := n.Keep(ctx); err != nil {
			t.Error(err)
		}
	})
	stop = func() { cancel(); wg.Wait() }
	t.Cleanup(stop)
	return stop
}

func await(t *testing.T, file, want string) {
	t.Helper()
	must.Eventually(t, func() error {
		if got, err := os.ReadFile(file); string(got) != want {
			return errors.Join(fmt.Errorf("%s holds %q, want %q", file, got, want), err)
		}
		return nil
	})
}

func TestNewestRewriteEndsUpChained(t *testing.T) {
	for name, rewrite := range rewrites {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, map[string]string{"10-a.conflist": version(0)})
			file := n.ConfDir + "/10-a.conflist"
			stop := keep(t, n)
			random, v := rand.New(rand.NewPCG(1, 2)), 0
			for range 20 {
				// A burst, so that writes land at every stage of a repair.
				for range 4 {
					v++
					must.NoError(t, rewrite(file, version(v)))
					time.Sleep(time.Duration(random.IntN(4000)) * time.Microsecond)
				}
				await(t, file, chainedVersion(v))
			}
			stop()
			if got := content(t, file); got != chainedVersion(v) {
				t.Errorf("after stopping: %s", got)
			}
		})
	}
}

// The write lands after the last look at the file, which no comparison can catch.
func TestWriteJustBeforeTheExchangeIsKept(t *testing.T) {
	for name, rewrite := range rewrites {
		n := newNode(t, map[string]string{"a": version(1), "temp": chainedVersion(1)})
		file, temp := n.ConfDir+"/a", n.ConfDir+"/temp"
		old, err := read(file)
		must.NoError(t, errors.Join(err, rewrite(file, version(2))))
		err = exchange(temp, file, old, snapshot{[]byte(chainedVersion(1)), old.info})
		if got := content(t, file); !errors.Is(err, errChanged) || got != version(2) {
			t.Errorf("%s: got %s and error %v, want the primary's write", name, got, err)
		}
	}
}

func TestWriteToAFileOpenedBeforeTheExchangeIsKept(t *testing.T) {
	n := newNode(t, map[string]string{"a": version(1), "temp": chainedVersion(1)})
	file, temp := n.ConfDir+"/a", n.ConfDir+"/temp"
	old, err := read(file)
	must.NoError(t, err)
	writer, err := os.OpenFile(file, os.O_WRONLY, 0)
	must.NoError(t, err)

	done := make(chan error)
	go func() { done <- exchange(temp, file, old, snapshot{[]byte(chainedVersion(1)), old.info}) }()
	await(t, file, chainedVersion(1))
	time.Sleep(3 * openGrace)
	_, err = writer.WriteString(version(2))
	must.NoError(t, errors.Join(err, writer.Close()))
	if err := <-done; !errors.Is(err, errChanged) || content(t, file) != version(2) {
		t.Errorf("got %s and error %v, want the primary's write", content(t, file), err)
	}
}

func TestReadersNeverSeeHalfAFile(t *testing.T) {
	t.Parallel()
	n := newNode(t, map[string]string{"10-a.conflist": version(0)})
	file := n.ConfDir + "/10-a.conflist"
	keep(t, n)
	padding := `{"padding":"` + strings.Repeat("x", 1<<18) + `",`
	for v := range 10 {
		must.NoError(t, rewrites["rename"](file, padding+version(v)[1:]))
		for limit := time.Now().Add(30 * time.Second); ; {
			got := content(t, file)
			if !json.Valid([]byte(got)) || time.Now().After(limit) {
				t.Fatalf("read %d bytes that are broken, or still unchained", len(got))
			}
			if got == padding+chainedVersion(v)[1:] {
				break
			}
		}
	}
}

func TestKeepWaitsForAUsableFile(t *testing.T) {
	t.Parallel()
	n := newNode(t, nil)
	file := n.ConfDir + "/10-a.conflist"
	must.NoError(t, os.Remove(n.ConfDir))
	keep(t, n)
	await(t, n.binary(), "program")
	if _, err := os.Stat(n.ConfDir); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("something was configured with no primary (error %v)", err)
	}
	write(t, file, version(1))
	await(t, file, chainedVersion(1))

	// A pass repairs the binary first, so by its second return one has met the broken file.
	write(t, file, "{")
	for range 2 {
		must.NoError(t, os.Remove(n.binary()))
		await(t, n.binary(), "program")
	}
	await(t, file, "{")
	write(t, file, version(2))
	await(t, file, chainedVersion(2))

	earlier := n.ConfDir + "/05-b.conflist"
	write(t, earlier, version(3))
	await(t, earlier, chainedVersion(3))
}
