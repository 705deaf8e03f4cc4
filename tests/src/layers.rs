//! Imports point one way: between the library's modules, and between the files of any one module.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use syn::{Item, UseTree, Visibility, visit::Visit};

/// A path from the crate's root, as in `["queue", "route", "Route"]`.
type Name = Vec<String>;

/// What one file says, apart from its unit tests.
#[derive(Default)]
struct Module {
    children: Vec<String>,
    defined: BTreeSet<String>,
    used: Vec<Name>,
    /// Paths that it only passes on.
    exported: Vec<Name>,
}

/// Each path of a `use`.
fn paths(prefix: &[String], tree: &UseTree) -> Vec<Name> {
    let with = |ident: &syn::Ident| [prefix, &[ident.to_string()]].concat();
    match tree {
        UseTree::Path(path) => paths(&with(&path.ident), &path.tree),
        UseTree::Group(group) => group.items.iter().flat_map(|tree| paths(prefix, tree)).collect(),
        UseTree::Name(name) => vec![with(&name.ident)],
        UseTree::Rename(name) => vec![with(&name.ident)],
        UseTree::Glob(_) => vec![prefix.into()],
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Mod(module) if module.content.is_none() => {
                return self.children.push(module.ident.to_string());
            }
            Item::Mod(_) => return,
            Item::Use(import) if matches!(import.vis, Visibility::Inherited) => {
                self.used.extend(paths(&[], &import.tree));
            }
            Item::Use(export) => self.exported.extend(paths(&[], &export.tree)),
            Item::Const(syn::ItemConst { ident, .. })
            | Item::Enum(syn::ItemEnum { ident, .. })
            | Item::Fn(syn::ItemFn { sig: syn::Signature { ident, .. }, .. })
            | Item::Struct(syn::ItemStruct { ident, .. })
            | Item::Trait(syn::ItemTrait { ident, .. })
            | Item::Type(syn::ItemType { ident, .. }) => _ = self.defined.insert(ident.to_string()),
            _ => {}
        }
        syn::visit::visit_item(self, item);
    }

    fn visit_visibility(&mut self, _: &Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        self.used.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        syn::visit::visit_path(self, path);
    }
}

struct Crate(BTreeMap<Name, Module>);

impl Crate {
    fn read(root: &str) -> Self {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(root);
        let (mut modules, mut left) = (BTreeMap::new(), vec![Name::new()]);
        while let Some(name) = left.pop() {
            let stem = root.join(PathBuf::from_iter(&name));
            let files = [stem.join("lib.rs"), stem.join("mod.rs"), stem.with_extension("rs")];
            // A module with a `#[path]` is another package's file.
            let text =
                files.iter().find_map(|file| fs::read_to_string(file).ok()).unwrap_or_default();
            let mut module = Module::default();
            module.visit_file(&syn::parse_file(&text).unwrap());
            left.extend(module.children.chunks(1).map(|child| [&name, child].concat()));
            modules.insert(name, module);
        }
        Self(modules)
    }

    /// The file that defines what `path` means in `module`, if that is in this crate.
    fn home(&self, module: &[String], path: &[String]) -> Option<Name> {
        let Some((first, rest)) = path.split_first() else { return Some(module.into()) };
        let own = &self.0[module];
        match first.as_str() {
            "crate" => self.home(&[], rest),
            "super" => self.home(&module[..module.len() - 1], rest),
            "self" => self.home(module, rest),
            _ if own.children.contains(first) => self.home(&[module, &path[..1]].concat(), rest),
            _ if own.defined.contains(first) => Some(module.into()),
            _ => {
                let is_import = |used: &&Name| used.last() == Some(first) && used[0] != *first;
                self.home(module, own.used.iter().chain(&own.exported).find(is_import)?)
            }
        }
    }

    /// The other files from which `module` takes anything.
    fn imports(&self, module: &Name) -> BTreeSet<Name> {
        let homes = self.0[module].used.iter().filter_map(|path| self.home(module, path));
        homes.filter(|home| home != module).collect()
    }
}

/// Each module of the library may import only those before it.
const LAYERS: [&str; 19] = [
    "nvme/spec",
    "error",
    "log",
    "wait",
    "units",
    "pattern",
    "nvme/dma",
    "system",
    "poll",
    "file",
    "format",
    "nvme/soft",
    "nvme/transport",
    "nvme/driver",
    "nvme/volume",
    "cuda",
    "queue",
    "engine",
    "api",
];

/// The place in `LAYERS` of a file. The roots of the crate and of `nvme` have none.
fn layer_of(file: &Name) -> Option<usize> {
    let path = file.join("/") + "/";
    let layer = LAYERS.iter().position(|layer| path.starts_with(&format!("{layer}/")));
    assert!(layer.is_some() || path == "/" || path == "nvme/", "{path} is in no layer");
    layer
}

#[test]
fn each_module_of_the_library_imports_only_those_listed_before_it() {
    let library = Crate::read("src");
    let mut checked = 0;
    for module in library.0.keys().filter(|name| layer_of(name).is_some()) {
        for import in library.imports(module) {
            assert!(layer_of(&import) <= layer_of(module), "{module:?} imports {import:?}");
            checked += 1;
        }
    }
    assert!(checked > 300, "{checked}");
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let mut circles = Vec::new();
    for root in ["src", "sim/src", "bins/src", "capi/src", "python/src", "bench/src"] {
        let files = Crate::read(root);
        let imports: BTreeMap<_, _> = files.0.keys().map(|it| (it, files.imports(it))).collect();
        for (&file, own) in &imports {
            for first in own {
                let (mut reached, mut left) = (BTreeSet::new(), vec![first]);
                while let Some(next) = left.pop() {
                    left.extend(imports[next].iter().filter(|&import| reached.insert(import)));
                }
                if reached.contains(file) {
                    circles.push(format!("{root}: {} -> {}", file.join("/"), first.join("/")));
                }
            }
        }
    }
    assert!(circles.is_empty(), "{circles:#?}");
}
