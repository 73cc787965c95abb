package hubclient

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	"k8s.io/client-go/rest"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
)

// token puts the daemon's service account token in each call.
type token struct {
	file            string
	api             *rest.RESTClient
	namespace, node string

	mu        sync.Mutex
	requested string
	renewAt   time.Time
}

// RequireTransportSecurity implements credentials.PerRPCCredentials.
func (*token) RequireTransportSecurity() bool { return true }

// GetRequestMetadata implements credentials.PerRPCCredentials.
func (t *token) GetRequestMetadata(ctx context.Context, _ ...string) (map[string]string, error) {
	text, err := t.current(ctx)
	return map[string]string{"authorization": "Bearer " + text}, err
}

func (t *token) current(ctx context.Context) (string, error) {
	if t.file != "" {
		// The kubelet replaces the file before the token expires.
		text, err := os.ReadFile(t.file)
		return strings.TrimSpace(string(text)), err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if time.Now().Before(t.renewAt) {
		return t.requested, nil
	}
	body, err := json.Marshal(authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{
		Audiences:      []string{hubv1.Name},
		BoundObjectRef: &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Node", Name: t.node},
	}})
	if err != nil {
		return "", err
	}
	answer, err := do[authenticationv1.TokenRequest](ctx, t.api.Post().AbsPath("/api/v1").Namespace(t.namespace).
		Resource("serviceaccounts").Name(hubv1.DaemonAccount).SubResource("token").SetHeader("Content-Type", "application/json").Body(body))
	if err != nil {
		return "", fmt.Errorf("request a token of service account %s/%s for node %s: %w", t.namespace, hubv1.DaemonAccount, t.node, err)
	}
	t.requested, t.renewAt = answer.Status.Token, time.Now().Add(time.Until(answer.Status.ExpirationTimestamp.Time)/2)
	return t.requested, nil
}
