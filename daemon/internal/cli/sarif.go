package cli

import (
	"net/url"
	"path/filepath"
	"strings"

	"github.com/latch-policy/latch/daemon/internal/cli/analyze"
)

const formatSARIF format = "sarif"

// These types are the part of SARIF 2.1.0 that findings need.
type (
	sarifLog struct {
		Version string     `json:"version"`
		Runs    []sarifRun `json:"runs"`
	}
	sarifRun struct {
		Tool struct {
			Driver struct {
				Name    string      `json:"name"`
				Version string      `json:"version,omitempty"`
				Rules   []sarifRule `json:"rules"`
			} `json:"driver"`
		} `json:"tool"`
		Results []sarifResult `json:"results"`
	}
	sarifRule struct {
		ID          analyze.Check `json:"id"`
		Description sarifText     `json:"shortDescription"`
	}
	sarifText struct {
		Text string `json:"text"`
	}
	sarifResult struct {
		RuleID    analyze.Check   `json:"ruleId"`
		RuleIndex int             `json:"ruleIndex"`
		Level     string          `json:"level"`
		Message   sarifText       `json:"message"`
		Locations []sarifLocation `json:"locations,omitempty"`
	}
	sarifLocation struct {
		Physical struct {
			Artifact struct {
				URI string `json:"uri"`
			} `json:"artifactLocation"`
			Region struct {
				StartLine int `json:"startLine"`
			} `json:"region"`
		} `json:"physicalLocation"`
	}
)

// sarifEscaper keeps a message from being read as placeholders or links.
var sarifEscaper = strings.NewReplacer("{", "{{", "}", "}}", "](", "] (")

func sarifOf(findings []analyze.Finding, version string) sarifLog {
	run := sarifRun{Results: []sarifResult{}}
	driver := &run.Tool.Driver
	driver.Name, driver.Version = "latchctl", version
	for _, c := range analyze.Checks {
		driver.Rules = append(driver.Rules, sarifRule{c.Check, sarifText{c.Summary}})
	}
	for _, f := range findings {
		result := sarifResult{
			RuleID: f.Check, RuleIndex: analyze.CheckIndex(f.Check), Level: pick(f.Severity == analyze.Info, "note", string(f.Severity)),
			Message: sarifText{sarifEscaper.Replace(f.Where() + ": " + f.Message)},
		}
		if f.File != "" {
			var at sarifLocation
			at.Physical.Artifact.URI, at.Physical.Region.StartLine = fileURI(f.File), f.Line
			result.Locations = append(result.Locations, at)
		}
		run.Results = append(run.Results, result)
	}
	return sarifLog{"2.1.0", []sarifRun{run}}
}

// fileURI leaves a relative path relative, so that a code host finds it in the repository.
func fileURI(path string) string {
	uri := url.URL{Path: filepath.ToSlash(filepath.Clean(path))}
	if filepath.IsAbs(path) {
		uri.Scheme, uri.Path = "file", "/"+strings.TrimPrefix(uri.Path, "/")
	}
	return uri.String()
}
