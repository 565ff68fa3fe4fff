package main

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"

	"warmpath/assets"
	"warmpath/daemon/config"
	"warmpath/tokenpool"
)

const assetsUsage = `Usage: warmpath assets COMMAND [FLAGS]

Commands:
  seal DIR        Write a manifest for a model folder
  verify DIR...   Check folders, and fail unless all are available
  list ROOT...    Show the assets in and under folders, or those of --config FILE
`

func runAssets(_ context.Context, e *env, args []string) error {
	if len(args) == 0 {
		return usagef("give seal, verify or list")
	}
	switch args[0] {
	case "seal":
		return sealAsset(e, args[1:])
	case "verify", "list":
		return inspectAssets(e, args[0], args[1:])
	case "-h", "-help", "--help":
		fmt.Fprint(e.stdout, assetsUsage)
		return flag.ErrHelp
	}
	return usagef("unknown command %q; give seal, verify or list", args[0])
}

// assetReport is one row of the output.
type assetReport struct {
	Path         string               `json:"path"`
	ID           string               `json:"id"`
	State        assets.State         `json:"state"`
	Reason       string               `json:"reason,omitempty"`
	Revision     string               `json:"revision,omitempty"`
	Fingerprint  string               `json:"fingerprint,omitempty"`
	Models       []string             `json:"models,omitempty"`
	Capabilities *assets.Capabilities `json:"capabilities,omitempty"`
}

func sealAsset(e *env, args []string) error {
	flags := newFlags("assets seal DIR [FLAGS]")
	id := flags.String("id", "", "the asset's `ID` (default: the folder's name)")
	revision := flags.String("revision", "", "its `REVISION` (default: the snapshot's, or the start of the fingerprint)")
	var models []string
	flags.Func("model", "`NAME` of a compatible model; may be repeated (default: the id)", func(name string) error {
		models = append(models, name)
		return nil
	})
	capabilities := flags.String("capabilities", "chat,tools,thinking", "`LIST` of what requests may use, or none")
	disabled := flags.Bool("disabled", false, "keep the asset from being used")
	asJSON := flags.Bool("json", false, "print JSON")
	dirs, err := e.parse(flags, args, 1)
	if err != nil {
		return err
	}
	if len(dirs) == 0 {
		return usagef("give the folder to seal")
	}
	declared, err := parseCapabilities(*capabilities)
	if err != nil {
		return err
	}

	// Sealing again renews the sums. It must not quietly allow what the old manifest forbade.
	folder := assets.At(dirs[0])
	manifest, err := folder.Manifest()
	if err != nil {
		return fmt.Errorf("mend or remove the old manifest first: %w", err)
	}
	manifest = cmp.Or(manifest, &assets.Manifest{Capabilities: declared})
	manifest.ID, manifest.Revision = cmp.Or(*id, manifest.ID), *revision
	flags.Visit(func(given *flag.Flag) {
		switch given.Name {
		case "model":
			manifest.Models = models
		case "capabilities":
			manifest.Capabilities = declared
		case "disabled":
			manifest.Disabled = *disabled
		}
	})
	if _, err := folder.Seal(*manifest, tryAsset); err != nil {
		return fmt.Errorf("seal %s: %w", dirs[0], err)
	}
	return printAssets(e, []assetReport{inspectAsset(folder, assets.Pin{}, nil)}, *asJSON)
}

func parseCapabilities(list string) (declared assets.Capabilities, err error) {
	if list == "none" {
		return declared, nil
	}
	known := map[string]*bool{"chat": &declared.Chat, "tools": &declared.Tools, "thinking": &declared.Thinking}
	for name := range strings.SplitSeq(list, ",") {
		set := known[strings.TrimSpace(name)]
		if set == nil {
			return declared, usagef("unknown capability %q; give chat, tools and thinking, or none", name)
		}
		*set = true
	}
	return declared, nil
}

// tryAsset loads an asset as the daemon would, which finds faults that sums can't.
func tryAsset(asset *assets.Asset) error {
	encoder, err := tokenpool.NewEncoder(asset, tokenpool.Model{})
	if err == nil {
		encoder.Close()
	}
	return err
}

func inspectAssets(e *env, command string, args []string) error {
	flags := newFlags("assets " + command + " [DIR...] [FLAGS]")
	configFile := flags.String("config", "", "also take the asset roots and tokenizer folders of the configuration `FILE`")
	var pin assets.Pin
	if command == "verify" {
		flags.StringVar(&pin.Revision, "revision", "", "the `REVISION` that each DIR must have")
		flags.StringVar(&pin.Fingerprint, "fingerprint", "", "the `FINGERPRINT` that each DIR must have")
	}
	asJSON := flags.Bool("json", false, "print JSON")
	dirs, err := e.parse(flags, args, -1)
	if err != nil {
		return err
	}
	if len(dirs) == 0 && *configFile == "" {
		return usagef("give a folder or --config FILE")
	}
	if err := pin.Validate(); err != nil {
		return usagef("%v", err)
	}

	reports := []assetReport{}
	for _, dir := range dirs {
		reports = append(reports, inspectRoot(dir, pin, command == "verify")...)
	}
	if *configFile != "" {
		loaded, err := config.Source{File: *configFile, Getenv: e.getenv}.Load()
		if err != nil {
			return err
		}
		reports = append(reports, inspectConfigured(loaded.TokenPoolConfig())...)
	}
	if err := printAssets(e, reports, *asJSON); err != nil {
		return err
	}
	if command == "verify" && slices.ContainsFunc(reports, func(r assetReport) bool { return r.State != assets.Available }) {
		return errReported
	}
	return nil
}

// inspectRoot reports the assets in and under dir. If one is expected, finding none is reported too.
func inspectRoot(dir string, pin assets.Pin, expectOne bool) (reports []assetReport) {
	folders, err := assets.Scan(dir)
	if err != nil {
		return []assetReport{{Path: dir, State: assets.StateOf(err), Reason: err.Error()}}
	}
	if len(folders) == 0 && expectOne {
		folders = append(folders, assets.At(dir))
	}
	for _, folder := range folders {
		reports = append(reports, inspectAsset(folder, pin, tryAsset))
	}
	return reports
}

// inspectConfigured reports each configured model under its pin, and then the roots' other assets.
func inspectConfigured(pool tokenpool.Config) (reports []assetReport) {
	for _, model := range pool.Models {
		folder, err := pool.Locate(model)
		report := assetReport{ID: model.Asset, State: assets.StateOf(err), Reason: fmt.Sprint(err)}
		if err == nil {
			report = inspectAsset(folder, assets.Pin{Revision: model.Revision, Fingerprint: model.Fingerprint}, tryAsset)
		}
		report.Models = []string{model.Name}
		reports = append(reports, report)
	}
	for _, root := range pool.Roots {
		for _, found := range inspectRoot(root, assets.Pin{}, false) {
			if !slices.ContainsFunc(reports, func(r assetReport) bool { return r.Path == found.Path }) {
				reports = append(reports, found)
			}
		}
	}
	return reports
}

func inspectAsset(folder assets.Folder, pin assets.Pin, try func(*assets.Asset) error) assetReport {
	report := assetReport{Path: folder.Path(), ID: folder.Name(), Revision: folder.Revision()}
	manifest, _ := folder.Manifest() // Load reports the error
	if manifest != nil {
		report.ID, report.Revision, report.Models, report.Capabilities = manifest.ID, manifest.Revision, manifest.Models, &manifest.Capabilities
	}
	asset, err := folder.Load(pin)
	if err == nil && try != nil {
		err = try(asset)
	}
	if report.State = assets.StateOf(err); err != nil {
		report.Reason = err.Error()
		return report
	}
	report.Fingerprint = asset.Fingerprint
	var notes []string
	if manifest == nil {
		notes = append(notes, "not sealed")
	}
	if asset.Template == "" && asset.Format == "" {
		notes = append(notes, "no chat template")
	}
	report.Reason = strings.Join(notes, "; ")
	return report
}

func printAssets(e *env, reports []assetReport, asJSON bool) error {
	if asJSON {
		return e.printJSON(reports)
	}
	table := tabwriter.NewWriter(e.stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "ID\tREVISION\tSTATE\tMODELS\tPATH\tDETAIL")
	for _, r := range reports {
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\n", cmp.Or(r.ID, "-"), cmp.Or(r.Revision, "-"), r.State,
			cmp.Or(strings.Join(r.Models, ","), "-"), cmp.Or(r.Path, "-"), strings.Join(strings.Fields(r.Fingerprint+" "+r.Reason), " "))
	}
	return table.Flush()
}
