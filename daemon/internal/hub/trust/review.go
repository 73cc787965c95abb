package trust

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	authenticationv1 "k8s.io/api/authentication/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/client-go/kubernetes"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
)

const (
	requestTimeout = 5 * time.Second
	maxReviews     = 16 // at once
	// maxRefusals is how many tokens without a known signature the API server is made to refuse in a second.
	maxRefusals   = 2
	cachedReviews = 20_000
	keysInterval  = 30 * time.Second

	extraPrefix = "authentication.kubernetes.io/"
)

var algorithms = []jose.SignatureAlgorithm{jose.RS256, jose.ES256, jose.ES384, jose.ES512}

// Reviewer learns from the API server which node a token belongs to.
//
// Anyone can send tokens, so it first checks their signatures itself. That only decides which
// queue a token waits in: forged ones cannot delay the daemons' own, or flood the API server.
type Reviewer struct {
	client    kubernetes.Interface
	namespace string
	ttl       time.Duration
	log       *slog.Logger

	reviews *cache.LRUExpireCache
	// signed and unsigned hold a place for each review under way.
	signed, unsigned chan struct{}
	refusals         *rate.Limiter
	keys             atomic.Pointer[jose.JSONWebKeySet]
	keysReads        *rate.Limiter
}

// review is the API server's answer: a node, or a refusal.
type review struct {
	node string
	err  error
}

// NewReviewer returns a Reviewer for the daemons of a namespace. An answer holds for ttl.
func NewReviewer(client kubernetes.Interface, namespace string, ttl time.Duration, log *slog.Logger) *Reviewer {
	return &Reviewer{
		client: client, namespace: namespace, ttl: ttl, log: log, reviews: cache.NewLRUExpireCache(cachedReviews),
		signed: make(chan struct{}, maxReviews), unsigned: make(chan struct{}, maxRefusals),
		refusals: rate.NewLimiter(maxRefusals, maxRefusals), keysReads: rate.NewLimiter(rate.Every(keysInterval), 1),
	}
}

func refuse(format string, args ...any) error {
	return status.Errorf(codes.Unauthenticated, format, args...)
}

func refused(err error) bool { return status.Code(err) == codes.Unauthenticated }

func (r *Reviewer) account() string {
	return "system:serviceaccount:" + r.namespace + ":" + hubv1.DaemonAccount
}

// node returns the node of a daemon's token. An error is a refusal, or means that there is no answer now.
func (r *Reviewer) node(ctx context.Context, token string) (string, error) {
	key := sha256.Sum256([]byte(token))
	if known, ok := r.reviews.Get(key); ok {
		return known.(review).node, known.(review).err
	}
	var claims jwt.Claims
	parsed, err := jwt.ParseSigned(token, algorithms)
	if err != nil || parsed.UnsafeClaimsWithoutVerification(&claims) != nil || claims.Subject != r.account() || !claims.Audience.Contains(hubv1.Name) {
		return "", refuse("the hub takes only a token of %s for the audience %s", r.account(), hubv1.Name)
	}
	signed, queue := r.isSigned(ctx, parsed), r.unsigned
	if signed {
		queue = r.signed
	}
	select {
	case queue <- struct{}{}:
		defer func() { <-queue }()
	case <-ctx.Done():
		return "", status.FromContextError(ctx.Err()).Err()
	}
	if !signed && r.refusals.Tokens() < 1 {
		return "", status.Error(codes.Unavailable, "the token has no known signature, and too many such have been refused")
	}
	node, err := r.ask(ctx, token)
	switch {
	case err == nil || signed && refused(err):
		r.reviews.Add(key, review{node, err}, r.ttl)
	case !signed:
		r.refusals.Reserve()
	}
	return node, err
}

// isSigned reports whether one of the API server's keys has signed a token. Some clusters do not publish them.
func (r *Reviewer) isSigned(ctx context.Context, token *jwt.JSONWebToken) bool {
	known := func() bool {
		keys := r.keys.Load()
		return keys != nil && token.Claims(keys) == nil
	}
	if known() {
		return true
	}
	r.ReadKeys(ctx)
	return known()
}

// ReadKeys reads the keys that sign tokens, unless it has just done so.
func (r *Reviewer) ReadKeys(ctx context.Context) {
	if !r.keysReads.Allow() {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), requestTimeout)
	defer cancel()
	var keys jose.JSONWebKeySet
	body, err := r.client.CoreV1().RESTClient().Get().AbsPath("/openid/v1/jwks").SetHeader("Accept", "*/*").DoRaw(ctx)
	if err == nil {
		err = json.Unmarshal(body, &keys)
	}
	if err != nil {
		r.log.Warn("cannot read the keys that sign tokens, so forged tokens can delay daemons", "error", err)
		return
	}
	r.keys.Store(&keys)
}

func (r *Reviewer) ask(ctx context.Context, token string) (string, error) {
	// A caller that hangs up must not free its place while the API server still works.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), requestTimeout)
	defer cancel()
	answer, err := r.client.AuthenticationV1().TokenReviews().Create(ctx, &authenticationv1.TokenReview{
		Spec: authenticationv1.TokenReviewSpec{Token: token, Audiences: []string{hubv1.Name}},
	}, metav1.CreateOptions{})
	if err != nil {
		return "", r.noAnswer(err)
	}
	user := answer.Status.User
	extra := func(key string) string {
		if values := user.Extra[extraPrefix+key]; len(values) == 1 {
			return values[0]
		}
		return ""
	}
	switch {
	case !answer.Status.Authenticated || user.Username != r.account() || !slices.Contains(answer.Status.Audiences, hubv1.Name):
		return "", refuse("the API server does not accept the token: it is forged or expired, or its pod or node is gone")
	case extra("node-name") != "":
		return extra("node-name"), nil
	case extra("pod-name") == "":
		return "", refuse("the token is bound to no pod and no node")
	}
	// Before Kubernetes 1.30, a token names only its pod.
	pod, err := r.client.CoreV1().Pods(r.namespace).Get(ctx, extra("pod-name"), metav1.GetOptions{})
	switch {
	case err != nil && !apierrors.IsNotFound(err):
		return "", r.noAnswer(err)
	case err != nil || string(pod.UID) != extra("pod-uid") || pod.Spec.NodeName == "":
		return "", refuse("the token's pod is on no node")
	}
	return pod.Spec.NodeName, nil
}

var logNoAnswer = rate.Sometimes{Interval: time.Minute}

// noAnswer keeps the cause from the caller, who may be anyone.
func (r *Reviewer) noAnswer(cause error) error {
	logNoAnswer.Do(func() { r.log.Warn("cannot review tokens", "error", cause) })
	return status.Error(codes.Unavailable, "the hub cannot review the token now; its log says why")
}
