"""Words that mean the same in a label, so that `invoice_number` finds "Rechnungsnr." and "发票号码".

Any other word matches only itself. A word that is listed twice means both.
An underscore joins a phrase, and accents are left off.
"""

SYNONYMS = {
    # The sort of value.
    "number": "no nr num id # nummer numero nº n° nro gstin tin ustid 号 号码 编号 番号",
    "date": "dated timestamp dt dob birthday deadline zahlungsziel datum fecha tarikh 日期 日付",
    "time": "uhrzeit zeit heure hora tijd 时间",
    "name": "nom nombre nome naam 名称 姓名 氏名",
    "amount": "amt value betrag montant importe importo bedrag valor 金额 金額",
    "percent": "% percentage pct rate satz taux 率",
    "address": "addr location adresse anschrift adres direccion indirizzo 地址 住所 "
    "invoice_address rechnungsadresse rechnungsanschrift factuuradres",
    "phone": "tel telephone ph mobile telefon telefono telefoon 电话 手机 電話",
    "email": "e_mail mail courriel 邮箱",
    "url": "website web web_site homepage internet 网址",
    "iban": "",
    "currency": "wahrung devise moneda valuta 币种",
    # The document itself.
    "document": "invoice inv receipt rcpt bill doc statement transaction trans slip tax_invoice purchase "
    "rechnung beleg facture factuur factura fattura faktura 发票 单据 请求书 請求書",
    "issue": "issued issuance created emission 开票 发行 発行",
    "title": "subject titel betreff titre objet titulo 标题 主题",
    # Parties.
    "seller": "vendor co supplier merchant store shop company business issuer provider retailer restaurant "
    "payee organization organisation sender sold_by issued_by bill_from billed_from verkaufer lieferant firma "
    "vendeur fournisseur proveedor leverancier 销售方 销方 卖方 供应商 商户 公司",
    "customer": "cust client buyer purchaser recipient billing bill_to billed_to sold_to invoice_to "
    "invoiced_to issued_to kunde kunden kaufer empfanger acheteur cliente klant 购买方 购方 买方 客户 "
    "invoice_address rechnungsadresse rechnungsanschrift factuuradres facturation",
    "shipping": "ship_to shipped_to deliver_to delivery delv ship freight postage consignee versand "
    "lieferung liefer livraison envio verzend aflever 收货 运费",
    # Amounts.
    "total": "totals ttl sum endbetrag gesamt summe totaal totale jumlah 合计 总计 总额 总 合計",
    "final": "grand rounded after_rounding after_adj after_adjustment endbetrag 实付 价税",
    "subtotal": "sub_total subtot zwischensumme sous_total subtotaal 小计 小計",
    "untaxed": "excl excluding exclusive exclusief before_tax pre_tax without_tax ohne ht hors 不含税",
    "gross": "incl inc including inclusive inclusief included includes inkl with_tax with_gst brutto ttc 含税",
    "net": "after_discount nett netto",
    "tax": "vat gst hst sst sales_tax taxes gstin tin ustid mwst ust "
    "umsatzsteuer mehrwertsteuer steuer tva btw iva 税 税额 消費税",
    "discount": "disc saving saved rebate rabatt remise descuento korting 折扣 优惠",
    "rounding": "round rnd adj adjustment",
    "due": "payable to_pay limite pay_by owed owing balance deadline fallig falligkeit zahlungsziel "
    "zu_zahlen echeance a_payer vencimiento verval te_betalen 应付 到期",
    "paid": "tendered tender received bezahlt paye 已付 实收",
    "cash": "especes efectivo tunai 现金",
    "change": "ruckgeld 找零",
    "tip": "gratuity trinkgeld pourboire",
    "payment": "pay zahlung paiement reglement pago betaal 付款 支付",
    "method": "mode type form via 方式",
    # Lines of a table.
    "item": "product article artikel goods service line produit producto 项目 商品 货物 品名",
    "description": "desc particulars beschreibung bezeichnung designation libelle descripcion concepto "
    "descrizione omschrijving 描述",
    "code": "sku 编码 代码",
    "quantity": "qty qnty count number_of no_of pcs menge anzahl quantite qte "
    "hoeveelheid cantidad quantita aantal 数量",
    "price": "cost preis prix precio prezzo prijs 价格 单价 単価",
    "unit": "each per einzel unitaire unitario stuk 单位",
    # Other things that have numbers and dates.
    "order": "po p_o purchase_order bestellung bestell auftrag commande pedido 订单",
    "account": "acct acc a_c konto compte cuenta rekening 账号 账户",
    "reference": "ref referenz referentie",
    "registration": "reg regd",
    "contract": "vertrag contrat contrato 合同",
    "fax": "facsimile 传真",
    "birth": "born dob birthday geburt naissance nacimiento 出生",
    "from": "",
    "to": "",
    "start": "effective effective_from valid_from begin beginning commencement 开始",
    "end": "until effective_to valid_to expiry expiration expires exp valid_until 结束",
    # Parts of an address.
    "street": "strasse rue straat calle",
    "city": "town stadt ville ciudad 城市",
    "state": "province county 省",
    "postcode": "zip zip_code zipcode postal postal_code post_code plz 邮编",
    "country": "land pays pais 国家",
}

# These say nothing of which value is meant.
FILLERS = (
    "a an the of for in on at by is are was be or and your our my this s please full has have "
    "de du des la le les l d der die das van het del di 的"
)

# And these say little, so a name and a label need not agree on them.
WEAK_WORDS = frozenset(
    {"info", "information", "detail", "data", "field", "header", "metadata", "summary", "result", "sale"}
)

# Signs of currencies as they are used at home, which English does not have, or has for one currency only.
LOCAL_SIGNS = {
    "$": "CAD AUD NZD SGD HKD MXN",
    "US$": "USD",
    "S$": "SGD",
    "¥": "CNY",
    "￥": "CNY JPY",
    "元": "CNY",
    "RMB": "CNY",
    "円": "JPY",
    "RM": "MYR",
    "Rp": "IDR",
    "Rs": "INR PKR LKR",
    "zł": "PLN",
}
# They end a company's name.
LEGAL_FORMS = (
    r"ltd|limited|inc|incorporated|llc|llp|plc|corp|corporation|co|pvt|pty|pte|sdn|bhd|berhad|s/b|"
    r"gmbh|ag|(?<!\d )kg|ohg|sarl|sas|s\.a|s\.l|srl|s\.r\.l|s\.p\.a|b\.v|bv|n\.v|nv|oy|a/s|ltda|z o\.o"
)
# They stand by themselves in a street's name, or end its last word.
STREET_WORDS = (
    r"street|st|road|rd|avenue|ave|av|boulevard|blvd|lane|ln|drive|dr|way|highway|hwy|parkway|pkwy|place|square|"
    r"court|suite|floor|level|lot|block|building|p\.? ?o\.? box|postbus|rue|chemin|cedex|via|piazza|calle|avenida|"
    r"rua|ul|jalan|jln|lorong|taman|marg|nagar|\w*(?:straße|strasse|str|weg|platz|allee|gasse|straat|laan|plein)"
)
