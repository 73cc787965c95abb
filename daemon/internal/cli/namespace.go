package cli

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
)

// namespaceFlags gives every command -n and -A. A command whose results -n
// selects declares its own, which takes the place of the root's.
func (a *app) namespaceFlags(root *cobra.Command) {
	flags := root.PersistentFlags()
	flags.StringVarP(&a.namespace, "namespace", "n", "", "the namespace of a name that has none (default: the kubeconfig context's)")
	flags.BoolVarP(&a.allNamespaces, "all-namespaces", "A", false, "cover all namespaces, whatever -n says")
	complete(root, "namespace", a.liveModel().namespaceNames)
}

// settleNamespace lets -A override -n, as kubectl does.
func (a *app) settleNamespace(cmd *cobra.Command) error {
	a.namespace = strings.TrimSpace(a.namespace)
	if !a.allNamespaces {
		if a.namespace != "" && !isLabel(a.namespace) {
			return fmt.Errorf("--namespace: %q is not the name of one namespace", a.namespace)
		}
		return nil
	}
	a.namespace = ""
	if list, ok := cmd.Flag("namespace").Value.(pflag.SliceValue); ok {
		return list.Replace(nil)
	}
	return nil
}

func isLabel(text string) bool { return len(validation.IsDNS1123Label(text)) == 0 }

// qualify adds the namespace to a bare name such as web or service:web. It
// leaves any other end as it is, so that a name with a dot stays a domain name.
func (m *modelSource) qualify(end string) (string, error) {
	end = strings.TrimSpace(end)
	name := strings.TrimPrefix(end, "service:")
	if !isLabel(name) {
		return end, nil
	}
	if m.app.allNamespaces {
		return "", fmt.Errorf("%q could be in any namespace: name one in place of -A", end)
	}
	namespace, err := m.currentNamespace()
	return strings.TrimSuffix(end, name) + namespace + "/" + name, err
}

// currentNamespace returns the namespace of a bare name. latchctl -f reads no
// kubeconfig, so that the same files give the same answer on every machine.
func (m *modelSource) currentNamespace() (string, error) {
	switch {
	case m.app.namespace != "":
		return m.app.namespace, nil
	case len(m.files) > 0 && (!m.app.plugin || m.namespace != metav1.NamespaceDefault):
		return m.namespace, nil
	default:
		return m.app.kube.namespace()
	}
}
