package cli

import (
	"strings"
	"testing"
)

func TestEachSuggestedRuleHasItsEvidenceInAComment(t *testing.T) {
	fromOutside := `{"time":"2030-01-02T03:10:00Z","verdict":"allow","direction":"ingress","protocol":"TCP",` +
		`"source":{"kind":"node","address":"192.0.2.1","port":1,"node":"a\nb: c"},` +
		`"destination":{"kind":"pod","address":"10.0.0.2","port":22,"namespace":"shop","pod":"api-1-a","workload":"Deployment/api"}}` + "\n"
	log := recordAt("03:00:00", 9000) + recordAt("03:20:00", 9000) + fromOutside
	const twice = "2 connections, first seen 2030-01-02T03:00:00Z, last seen 2030-01-02T03:20:00Z\n"
	policies := wantRun(t, log, suggestLine, 1,
		" egress:\n # DNS: always allowed, though none was recorded\n - ports:\n - port: 53\n",
		" ingress:\n # shop/Deployment/web: "+twice+" - from:\n - podSelector:\n",
		` # 192.0.2.1 (node a\nb: c): 1 connection, first seen 2030-01-02T03:10:00Z, last seen 2030-01-02T03:10:00Z`+"\n - from:\n - ipBlock:\n",
		" # shop/Deployment/api: "+twice+" - ports:\n - port: 9000\n",
		"no recorded connection, so their policies allow none but DNS: shop/StatefulSet/db\n")
	if rules, comments := strings.Count(policies, "\n  - ports:")+strings.Count(policies, "\n  - from:"), strings.Count(policies, "\n  # "); rules != comments {
		t.Errorf("%d rules have %d comments", rules, comments)
	}
	wantRun(t, policies, "explain -f - --from shop/web --to shop/api --port 9000"+onShop, 0)
	if document := wantRun(t, log, suggestLine+"-o json", 1); strings.Contains(document, "seen") {
		t.Errorf("JSON has more than policies:\n%s", document)
	}
}

func TestSuggestStatesThePeriodOfItsFiles(t *testing.T) {
	for log, want := range map[string]string{
		webToAPI: "the records have no times, so the period that they cover is unknown",
		recordAt("03:01:30", 80) + recordAt("03:00:00", 80): "the records cover 2030-01-02T03:00:00Z to 2030-01-02T03:01:30Z (1m30s)",
		recordAt("03:00:00", 80) + recordAt("03:05:10", 80) + recordAt("05:00:00", 80): "the records cover 2030-01-02T03:00:00Z to 2030-01-02T05:00:00Z (2h0m0s), " +
			"with none from 2030-01-02T03:06:00Z to 2030-01-02T05:00:00Z",
	} {
		want += "; a file does not show lost records"
		wantRun(t, log, suggestLine, 0, "note: "+want+"\n", "# Suggested by Latch: "+want+".\n")
	}
}
