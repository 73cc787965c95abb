package lab

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/latch-policy/latch/internal/must"
)

// Labels are an object's labels.
type Labels = map[string]string

// NetworkPolicy returns the manifest of the policy "name" or "namespace/name".
// Its spec is the inside of a YAML flow mapping.
func NetworkPolicy(name, spec string) string {
	return manifest("networking.k8s.io/v1", "NetworkPolicy", name, spec)
}

// ClusterPolicy does the same for a ClusterNetworkPolicy.
func ClusterPolicy(name, spec string) string {
	return manifest("policy.networking.k8s.io/v1beta1", "ClusterNetworkPolicy", name, spec)
}

func manifest(version, kind, name, spec string) string {
	s := Spec(name)
	return fmt.Sprintf("apiVersion: %s\nkind: %s\nmetadata: {namespace: %q, name: %q}\nspec: {%s}\n",
		version, kind, s.Namespace, s.Name, strings.ReplaceAll(spec, "\t", " "))
}

// Apply writes a manifest on every node, and returns once it is in force on
// those that run latchd. It fails if one of them objects to the file.
func (l *Lab) Apply(file, text string) {
	l.t.Helper()
	l.Write(file, text)
	for _, status := range l.Sync() {
		for _, problem := range status.Source.Problems {
			if strings.Contains(problem, file) {
				l.t.Fatalf("%s: %s", status.Node, problem)
			}
		}
	}
}

// Remove takes a manifest from every node, and returns once that is in force.
func (l *Lab) Remove(file string) {
	l.t.Helper()
	must.NoError(l.t, l.remove(file))
	l.Sync()
}

// Namespace creates or relabels a namespace, and returns once that is in force.
func (l *Lab) Namespace(name string, labels Labels) {
	l.t.Helper()
	must.NoError(l.t, l.writeObject("namespace."+name+".json", &corev1.Namespace{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Namespace"},
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: labels},
	}))
	l.Sync()
}

// Sync returns once every running latchd has taken in its manifests, with the status of each.
func (l *Lab) Sync() []Status {
	l.t.Helper()
	var all []Status
	for _, n := range l.Nodes() {
		if n.Running() {
			all = append(all, n.Status())
		}
	}
	return all
}

// Write puts a manifest on every node, later ones too, and does not wait.
func (l *Lab) Write(file, text string) {
	l.t.Helper()
	must.NoError(l.t, l.write(file, text))
}

// Write puts a manifest on this node alone, and does not wait.
func (n *Node) Write(file, text string) {
	n.lab.t.Helper()
	must.NoError(n.lab.t, replaceFile(filepath.Join(n.ManifestDir, file), []byte(text), 0o644))
}

func (l *Lab) writeObject(file string, object runtime.Object) error {
	text, err := json.Marshal(object)
	if err != nil {
		return err
	}
	return l.write(file, string(text))
}

func (l *Lab) write(file, text string) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.manifests[file] = text
	var errs []error
	for _, n := range l.nodes {
		errs = append(errs, replaceFile(filepath.Join(n.ManifestDir, file), []byte(text), 0o644))
	}
	return errors.Join(errs...)
}

func (l *Lab) remove(file string) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.manifests, file)
	var errs []error
	for _, n := range l.nodes {
		errs = append(errs, os.RemoveAll(filepath.Join(n.ManifestDir, file)))
	}
	return errors.Join(errs...)
}

// replaceFile writes a file so that no reader sees part of it.
func replaceFile(file string, data []byte, mode os.FileMode) error {
	if err := os.WriteFile(file+".new", data, mode); err != nil {
		return err
	}
	return os.Rename(file+".new", file)
}
