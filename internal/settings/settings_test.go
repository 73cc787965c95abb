package settings

import (
	"encoding/json"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/latch-policy/latch/api"
)

var refused = map[string]string{
	`{"runDir": "/a", "runDir": "/b"}`:      `field "runDir" is given twice`,
	`{"runDir": "/a", "run\u0044ir": "/a"}`: `field "runDir" is given twice`,
	`{"RunDir": "/a"}`:                      `field "RunDir" is unknown`,
	`{"runDir": "/a\n"}`:                    `field "runDir" must be an absolute path, not "/a\n"`,
	"{\"timeout\": [\n1\n]}":                `field "timeout" must be a duration from "1s" to "2m", not [\n1\n]`,
	`{"timeout": "10"}`:                     `must be a duration`,
}

func TestAFaultIsNamedOnOneLine(t *testing.T) {
	for entry, want := range refused {
		if _, _, err := Parse([]byte(entry)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", entry, err, want)
		}
	}
}

// FuzzEntry checks that the installer, which reads the file, and the plugin,
// which gets what a runtime has decoded and encoded again, read the same.
func FuzzEntry(f *testing.F) {
	for entry := range refused {
		f.Add([]byte(entry))
	}
	f.Add([]byte(`{"type": "latch", "runDir": "/var/run/l\u0061tch/", "timeout": "1m30s", "cni.dev/x": [{}]}`))
	f.Fuzz(func(t *testing.T, entry []byte) {
		s, key, err := Parse(entry)
		var fields map[string]json.RawMessage
		if json.Unmarshal(entry, &fields) != nil {
			if err == nil {
				t.Fatalf("%q is no JSON object, but was read as %+v", entry, s)
			}
			return
		}
		if err != nil {
			if fields[key] == nil || len(err.Error()) > 2000 || strings.ContainsFunc(err.Error(), unicode.IsControl) {
				t.Fatalf("the key %q is blamed with %q", key, err)
			}
			return
		}
		if !strings.HasPrefix(s.RunDir, "/") || len(api.CNISocket(s.RunDir)) > maxSocketPath || s.Timeout < time.Second || s.Timeout > 2*time.Minute {
			t.Fatalf("%q was read as %+v", entry, s)
		}
		passed, _ := json.Marshal(fields)
		if again, _, err := Parse(passed); err != nil || again != s {
			t.Fatalf("%q was read as %+v, and %q as %+v, %v", entry, s, passed, again, err)
		}
	})
}
